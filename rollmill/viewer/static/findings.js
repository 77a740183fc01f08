import { get, post } from "./api.js";
import { breakable, emptyState, h, link, meter, pager, report, table } from "./dom.js";
import { count, counted } from "./format.js";
import { address, refresh } from "./navigation.js";

const POLL_MS = 700;

export async function findingsPage({ params, signal }) {
  const result = await get("findings", params, signal);
  if (result.running) return progress(result.progress, signal);
  const scan = (label, classes) => h("button", { class: classes, onclick: () => post("lint").then(refresh, report) }, label);
  if (result.error) return emptyState("The scan failed", result.error, scan("Scan again"));
  if (!result.scanned) {
    return emptyState(
      "Find what would ruin training",
      "A scan looks for NaN, frozen cameras, duplicates, jumps and more. It changes nothing.",
      scan("Scan now", "primary"),
      ["For a large corpus, run ", h("code", {}, "rollmill lint --output FILE"), " and start the viewer with ", h("code", {}, "--findings FILE"), "."],
    );
  }
  const found = result.rules.filter((rule) => rule.count);
  const stale = result.unscanned > 0 && `${counted(result.unscanned, "episode")} not scanned: added or changed since the scan, or left out of it.`;
  if (!found.length && stale) return emptyState(`${counted(result.unscanned, "episode")} not scanned`, "The scan found nothing in the others.", scan("Scan again", "primary"));
  if (!found.length) return emptyState("No findings", "The scan has nothing to report about these episodes.", scan("Scan again"));
  const filter = (rule, label, title) =>
    h("a", { class: "button", href: address("/findings", { rule }), title, "aria-current": rule === params.rule ? "true" : null }, label);
  const columns = [
    { title: "Where", cell: place, class: "name" },
    { title: "Rule", cell: (finding) => h("span", { class: "tag warn" }, finding.rule), class: "optional" },
    { title: "What", cell: (finding) => finding.message, class: "wide" },
  ];
  return h(
    "div",
    { class: "stack" },
    h("div", { class: "row" }, h("h1", {}, counted(result.total, "finding")), scan("Scan again", "last")),
    stale && h("p", { class: "findings" }, stale),
    h("div", { class: "row" }, filter(undefined, "All"), found.map((rule) => filter(rule.name, `${rule.name} · ${rule.count}`, rule.meaning))),
    h("div", { class: "card flush" }, table(columns, result.rows)),
    pager("/findings", params, result),
  );
}

/** It changes in place, so that the button stays under the pointer. */
function progress(first, signal) {
  const bar = h("span", { class: "stack progress" });
  const show = ({ done, total }) => {
    bar.replaceChildren(meter(done / (total || 1)), `${count(done)} of ${counted(total, "episode")}`);
    setTimeout(() => get("findings", {}, signal).then((result) => (result.running ? show(result.progress) : refresh()), report), POLL_MS);
  };
  show(first);
  const cancel = h("button", { onclick: () => post("cancel-lint").catch(report) }, "Cancel");
  return emptyState("Scanning…", bar, "You can keep browsing meanwhile.", cancel);
}

function place({ episode, dataset, steps }) {
  return episode ? link("/episode", { id: episode, step: steps[0]?.[0] }, breakable(episode)) : link("/episodes", { dataset }, `all of ${dataset}`);
}
