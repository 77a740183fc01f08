// The table of episodes. The server filters, sorts and pages it.

import { get } from "./api.js";
import { breakable, emptyState, h, link, linkButton, onKeys, outcome, pager, table } from "./dom.js";
import { NONE, count, counted, number, time } from "./format.js";
import { address, go, listOf } from "./navigation.js";

const OUTCOMES = { "": "Any outcome", success: "Success", failure: "Failure", unknown: "Not labelled" };

export async function episodesPage({ params, signal }) {
  const list = listOf(params);
  let result, problem;
  try {
    result = await get("episodes", params, signal);
  } catch (error) {
    problem = error.message;
    result = await get("episodes", {}, signal);
  }
  if (!result.episodes) return emptyState("No episodes yet", "They will be listed here once they are committed.");
  const isFiltered = result.total < result.episodes;
  const clear = link("/episodes", {}, "Clear the filters");
  const total = `${isFiltered ? `${count(result.total)} of ` : ""}${counted(result.episodes, "episode")}`;
  const first = !problem && result.rows.length > 0 && address("/episode", { id: result.rows[0].id, ...list });
  const focus = (id) => () => document.getElementById(id).focus();
  onKeys({ n: () => first && go(first), "/": focus("search"), w: focus("where"), o: focus("outcome") }, signal);
  const listing = [
    h("div", { class: "row" }, h("h1", {}, total), isFiltered && result.total > 0 && clear, first && linkButton(first, "Open the first", "N"), pager("/episodes", list, result)),
    result.total ? h("div", { class: "card flush" }, episodeTable(result, list)) : emptyState("No episode matches", clear),
    pager("/episodes", list, result),
  ];
  return h("div", { class: "stack" }, filters(list, result.datasets), problem ? h("p", { class: "problem", role: "alert" }, problem) : listing);
}

function filters(list, datasets) {
  const apply = (event) => {
    event.preventDefault();
    go(address("/episodes", { ...list, ...Object.fromEntries(new FormData(form)) }));
  };
  const field = (name, label, placeholder) =>
    h("input", { id: name, name, value: list[name], placeholder, "aria-label": label, autocomplete: "off", spellcheck: "false" });
  const menu = (name, label, options) =>
    h(
      "select",
      { id: name, name, "aria-label": label, onchange: apply },
      options.map(([value, text]) => h("option", { value, selected: value === list[name] }, text)),
    );
  const form = h(
    "form",
    { class: "filters", onsubmit: apply, onkeydown: (event) => event.key === "Escape" && event.target.blur() },
    field("search", "Search", "Search ids and instructions"),
    menu("dataset", "Dataset", [["", "All datasets"], ...datasets.map((name) => [name, name])]),
    menu("outcome", "Outcome", Object.entries(OUTCOMES)),
    field("where", "SQL condition", "SQL: num_steps > 50, id IN (SELECT episode FROM steps WHERE …)"),
    h("button", { class: "primary" }, "Filter"),
  );
  return form;
}

function episodeTable({ rows, columns: known }, list) {
  const sortable = (name, title, cell, classes) => {
    const sort = { [name]: "ascending", [`-${name}`]: "descending" }[list.sort];
    return { title: link("/episodes", { ...list, sort: sort === "ascending" ? `-${name}` : name }, title), cell, sort, class: classes };
  };
  const page = (row) => address("/episode", { id: row.id, ...list });
  const name = (row) => [h("a", { href: page(row) }, breakable(row.id)), row.rules.map((rule) => [" ", h("span", { class: "tag warn" }, rule)])];
  const has = (column) => known.includes(column); // For any episode of the corpus.
  const columns = [
    sortable("id", "Episode", name, "name"),
    sortable("num_steps", "Steps", (row) => count(row.num_steps), "number"),
    has("total_reward") && sortable("total_reward", "Return", (row) => number(row.total_reward), "number"),
    has("success") && sortable("success", "Outcome", (row) => outcome(row.success) || NONE, "centred"),
    has("instruction") && sortable("instruction", "Instruction", (row) => row.instruction, "wide optional"),
    sortable("added_at", "Added", (row) => time(row.added_at), "number muted optional"),
  ];
  const open = (row) => (event) => !event.target.closest("a") && getSelection().isCollapsed && go(page(row));
  return table(columns.filter(Boolean), rows, (row) => ({ class: "opens", onclick: open(row) }));
}
