import { get } from "./api.js";
import { cameraGrid } from "./camera.js";
import { Cutter } from "./cutter.js";
import { breakable, card, h, linkButton, onKeys, outcome, report, table, toast } from "./dom.js";
import { count, counted, number } from "./format.js";
import { deleteButton, instructionEditor, outcomeButtons } from "./labels.js";
import { address, go, listOf } from "./navigation.js";
import { Player } from "./player.js";
import { plotsOf } from "./plot.js";

let showsAllColumns = false; // It carries over to the next episode.

export async function episodePage({ params, corpus, signal }) {
  const list = listOf(params);
  const episode = await get("episode", { id: params.id, ...list }, signal);
  const player = new Player(episode.rows, episode.fps, signal);
  const cameras = cameraGrid(episode, player);
  const { main, rest } = plotsOf(episode, player);
  const grid = (plots) => h("div", { class: "plots" }, plots.map((plot) => plot.element));
  const summary = h("summary", { onclick: () => (showsAllColumns = !more.open) }, counted(rest.length, "other column"));
  const more = h("details", { class: "more", open: showsAllColumns || !main.length }, summary, grid(rest));
  const about = h("div", {}, facts(episode));
  const edits = corpus.editable && [outcomeButtons(episode, () => about.replaceChildren(facts(episode)), signal), deleteButton(episode, list, signal)];
  const cutter = corpus.editable && episode.num_steps > 1 ? new Cutter(episode, player, [...main, ...rest], list) : null;
  player.jump(+params.step);
  return h(
    "div",
    { class: "stack" },
    h("div", { class: "row" }, h("h1", {}, breakable(episode.id)), neighbours(episode.position, list, signal)),
    h("div", { class: "row" }, about, h("div", { class: "row last" }, linkButton(address("/compare", { a: episode.id, ...list }), "Compare"), edits)),
    corpus.editable ? instructionEditor(episode, signal) : episode.instruction && h("p", { class: "instruction" }, episode.instruction),
    findings(episode, player, [...main, ...rest]),
    h("div", { class: cameras && episode.plots.length ? "stage split" : "stage" }, cameras, h("div", { class: "stack" }, grid(main), rest.length > 0 && more)),
    details(episode),
    player.controls(cutter),
  );
}

export function facts(episode) {
  const texts = [
    counted(episode.num_steps, "step"),
    episode.fps && `${number(episode.fps)} fps`,
    episode.total_reward != null && `return ${number(episode.total_reward)}`,
    episode.seed != null && `seed ${episode.seed}`,
    episode.complete === false && "incomplete",
    episode.parent && `a piece of ${episode.parent}`,
    ...(episode.splits ?? []),
  ];
  return h("div", { class: "row facts" }, outcome(episode.success), h("span", { class: "muted" }, texts.filter(Boolean).join(" · ")));
}

function neighbours(position, list, signal) {
  const [previous, next] = [position.previous, position.next].map((id) => id && address("/episode", { id, ...list }));
  const back = { ...list, page: position.page };
  const move = (url, end) => () => (url ? go(url) : toast(`This is the ${end} episode of the list.`));
  onKeys({ p: move(previous, "first"), n: move(next, "last"), l: () => go(address("/episodes", back)) }, signal);
  const place = position.number ? `${count(position.number)} of ${count(position.total)}` : `${count(position.total)} others listed`;
  return h(
    "nav",
    { class: "pager", "aria-label": "Episodes" },
    linkButton(previous, "Previous", "P"),
    h("a", { href: address("/episodes", back), title: "Back to the list (L)" }, place),
    linkButton(next, "Next", "N"),
  );
}

function findings(episode, player, plots) {
  const element = h("ul", { class: "findings", hidden: true });
  const show = (finding) => {
    const [start] = finding.steps[0] ?? [];
    const jump = start != null && h("button", { onclick: () => player.jump(start) }, `Go to step ${count(start)}`);
    element.append(h("li", {}, h("span", { class: "tag warn" }, finding.rule), h("span", {}, finding.message), jump));
    element.hidden = false;
    plots.find((plot) => plot.facts.name === finding.column)?.mark(finding);
  };
  get("episode-findings", { id: episode.id }, player.signal).then((found) => found.forEach(show), report);
  return element;
}

function details({ columns, metadata }) {
  const aboutColumns = [
    { title: "Column", cell: (column) => breakable(column.name), class: "name" },
    { title: "Type", cell: (column) => column.type, class: "mono" },
    { title: "Rows", cell: (column) => count(column.rows), class: "number" },
  ];
  const aboutMetadata = [
    { title: "Key", cell: ([key]) => key, class: "name" },
    { title: "Value", cell: ([, value]) => h("pre", {}, value), class: "wide" },
  ];
  return h(
    "div",
    { class: "columns" },
    card("Columns", table(aboutColumns, columns)),
    card("Metadata", metadata.length ? table(aboutMetadata, metadata) : h("p", { class: "absent" }, "This episode has none.")),
  );
}
