// Shows the page that the address names. A page is a function of its context, and returns its content.

import { get, settled } from "./api.js";
import { comparePage } from "./compare.js";
import { emptyState, h, link } from "./dom.js";
import { episodePage } from "./episode.js";
import { episodesPage } from "./episodes.js";
import { findingsPage } from "./findings.js";
import { go, refresh } from "./navigation.js";
import { overviewPage } from "./overview.js";
import { reportPage } from "./scores.js";

// path: [page, title, tab]
const PAGES = {
  "/": [overviewPage, "Overview", "/"],
  "/episodes": [episodesPage, "Episodes", "/episodes"],
  "/episode": [episodePage, "Episode", "/episodes"],
  "/compare": [comparePage, "Compare", "/compare"],
  "/report": [reportPage, "Report", "/report"],
  "/findings": [findingsPage, "Findings", "/findings"],
};

const NEWS_EVERY_MS = 4000;

const main = document.querySelector("main");
let shown; // The corpus as it was when the page was made.
let visit = new AbortController(); // Ends a page's requests, timers and key handlers when it is left.

async function show() {
  visit.abort();
  visit = new AbortController();
  const { signal } = visit;
  const [page, title, tab] = PAGES[location.pathname];
  const params = Object.fromEntries(new URLSearchParams(location.search));
  for (const each of document.querySelectorAll(".top nav a")) each.ariaCurrent = each.pathname === tab ? "page" : null;
  main.ariaBusy = "true";
  let content;
  try {
    await settled();
    const corpus = (shown = await get("corpus", {}, signal));
    showIdentity(corpus);
    document.title = `${params.id ?? title} · ${corpus.name} · rollmill`;
    content = await page({ params, corpus, signal });
  } catch (error) {
    content = emptyState("This page cannot be shown", error.message, link("/episodes", {}, "See all episodes"));
  }
  if (signal.aborted) return;
  const focused = document.activeElement.id;
  main.replaceChildren(content);
  if (main.dataset.path !== location.pathname) scrollTo(0, 0);
  main.dataset.path = location.pathname;
  main.ariaBusy = "false";
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
}

/** Offers a newer version, rather than changing the page under the user's hands. */
async function watchForNews() {
  const before = shown;
  try {
    const now = before && !document.hidden && (await get("corpus"));
    await settled();
    if (now && shown === before && now.origin !== shown.origin) showIdentity(shown, "Another corpus is here now. Show it");
    else if (now && shown === before && now.version > shown.version) showIdentity(shown, `Show version ${now.version}`);
  } catch {
    // The next page or edit says what is wrong.
  }
  setTimeout(watchForNews, NEWS_EVERY_MS);
}

function showIdentity(corpus, news) {
  document.getElementById("corpus").replaceChildren(
    h("strong", { title: corpus.url }, corpus.name),
    h("span", { class: "tag" }, `version ${corpus.version}`),
    h("span", { class: corpus.editable ? "tag warn" : "tag" }, corpus.editable ? "editing" : "read-only"),
    news ? h("button", { class: "news", onclick: refresh }, news) : "",
  );
}

document.addEventListener("click", (event) => {
  const target = event.target.closest("a[href]");
  if (!target || event.metaKey || event.ctrlKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  go(target.href);
});
// What the mouse presses does not keep the focus, so that the space bar still plays.
document.addEventListener("mousedown", (event) => {
  if (!event.target.closest("button, summary") || event.target.closest("dialog")) return;
  event.preventDefault();
  document.activeElement.blur();
});
addEventListener("committed", ({ detail: version }) => version === shown.version + 1 && showIdentity((shown = { ...shown, version })));
addEventListener("popstate", show);
show();
setTimeout(watchForNews, NEWS_EVERY_MS);
