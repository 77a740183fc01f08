// Shows the page that the address names. A page is a function of its context, and returns its content.

import { get } from "./api.js";
import { comparePage } from "./compare.js";
import { emptyState, h, link } from "./dom.js";
import { episodePage } from "./episode.js";
import { episodesPage } from "./episodes.js";
import { findingsPage } from "./findings.js";
import { go } from "./navigation.js";
import { overviewPage } from "./overview.js";

// path: [page, title, tab]
const PAGES = {
  "/": [overviewPage, "Overview", "/"],
  "/episodes": [episodesPage, "Episodes", "/episodes"],
  "/episode": [episodePage, "Episode", "/episodes"],
  "/compare": [comparePage, "Compare", "/compare"],
  "/findings": [findingsPage, "Findings", "/findings"],
};

const main = document.querySelector("main");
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
    const corpus = await get("corpus", {}, signal);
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

function showIdentity(corpus) {
  document.getElementById("corpus").replaceChildren(
    h("strong", { title: corpus.url }, corpus.name),
    h("span", { class: "tag" }, `version ${corpus.version}`),
    h("span", { class: corpus.editable ? "tag warn" : "tag" }, corpus.editable ? "editing" : "read-only"),
  );
}

document.addEventListener("click", (event) => {
  const target = event.target.closest("a[href]");
  if (!target || event.metaKey || event.ctrlKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  go(target.href);
});
addEventListener("popstate", show);
show();
