// What `rollmill report` prints, with each interval drawn.

import { get } from "./api.js";
import { emptyState, h, pager, table } from "./dom.js";
import { NONE, count, counted, number, percent } from "./format.js";
import { address, go } from "./navigation.js";

export async function reportPage({ params, signal }) {
  const asked = { by: params.by, where: params.where };
  let content;
  try {
    content = scores(await get("report", params, signal), asked);
  } catch (error) {
    content = h("p", { class: "problem", role: "alert" }, error.message);
  }
  return h("div", { class: "stack" }, grouping(asked), content);
}

function grouping({ by, where }) {
  const onsubmit = (event) => {
    event.preventDefault();
    go(address("/report", Object.fromEntries(new FormData(event.target))));
  };
  const field = (name, value, label, placeholder) =>
    h("input", { id: name, name, value, placeholder, "aria-label": label, autocomplete: "off", spellcheck: "false" });
  return h(
    "form",
    { class: "filters grouping", onsubmit },
    field("by", by, "Group by", "Group by: dataset, task, checkpoint, any metadata key or setting"),
    field("where", where, "SQL condition", "SQL, such as num_steps > 50"),
    h("button", { class: "primary" }, "Report"),
  );
}

function scores(result, asked) {
  const { by, rows, total, groups, warnings } = result;
  if (!groups) return emptyState("Nothing to report", asked.where ? "No episode meets the condition." : "There are no episodes yet.");
  const shown = groups > 1 ? [...rows, total] : rows;
  const label = (value) => (value == null ? "(none)" : typeof value === "string" ? value : JSON.stringify(value));
  const ends = shown.flatMap((row) => row.return_interval ?? [row.mean_return]).filter(Number.isFinite);
  const figure = (title, name, interval, format, scale) => [
    { title, cell: (row) => format(row[name]), class: "number" },
    { title: "95% interval", cell: (row) => row[interval]?.map((end) => format(end)).join(" to ") ?? NONE, class: "number muted" },
    { title: "", cell: (row) => row[name] != null && whisker(row[name], row[interval], scale), class: "drawn optional" },
  ];
  const columns = [
    ...by.map((name, place) => ({ title: name, cell: (row) => (row === total ? place === 0 && "All" : label(row[name])), class: "name" })),
    { title: "Episodes", cell: (row) => count(row.episodes), class: "number" },
    { title: "Successes", cell: (row) => (row.labelled ? `${count(row.successes)} of ${count(row.labelled)}` : NONE), class: "number" },
    ...figure("Success", "success_rate", "success_interval", percent, [0, 1]),
    ...figure("Return", "mean_return", "return_interval", number, [Math.min(...ends), Math.max(...ends)]),
  ];
  const notes = [total.filtered > 0 && `The figures count ${counted(total.filtered, "episode")} that a filter did not keep.`, ...warnings];
  return [
    h("div", { class: "row" }, h("h1", {}, `${counted(total.episodes, "episode")} in ${counted(groups, "group")}`), pager("/report", asked, result)),
    h("div", { class: "card flush" }, table(columns, shown, (row) => ({ class: row === total && "total" }))),
    notes.map((note) => note && h("p", { class: "muted" }, note)),
  ];
}

function whisker(value, interval, [low, high]) {
  const place = (at) => (high > low ? (100 * (at - low)) / (high - low) : 50);
  const line = interval && h("span", { style: { left: `${place(interval[0])}%`, right: `${100 - place(interval[1])}%` } });
  return h("span", { class: "whisker" }, line, h("i", { style: { left: `${place(value)}%` } }));
}
