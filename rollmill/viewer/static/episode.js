import { get, post } from "./api.js";
import { cameraGrid } from "./camera.js";
import { breakable, card, h, link, linkButton, onKeys, outcome, report, table, toast } from "./dom.js";
import { count, counted, number } from "./format.js";
import { address, go, listOf, refresh } from "./navigation.js";
import { Player } from "./player.js";
import { plotsOf } from "./plot.js";

export async function episodePage({ params, corpus, signal }) {
  const list = listOf(params);
  const episode = await get("episode", { id: params.id, ...list }, signal);
  const player = new Player(episode.rows, episode.fps, signal);
  const cameras = cameraGrid(episode, player);
  const { main, rest } = plotsOf(episode, player);
  const grid = (plots) => h("div", { class: "plots" }, plots.map((plot) => plot.element));
  const more = h("details", { class: "more", open: !main.length }, h("summary", {}, counted(rest.length, "other column")), grid(rest));
  player.jump(+params.step);
  return h(
    "div",
    { class: "stack" },
    h("div", { class: "row" }, h("h1", {}, breakable(episode.id)), neighbours(episode.position, list, signal)),
    h("div", { class: "row" }, facts(episode), actions(episode, list, corpus.editable)),
    episode.instruction && h("p", { class: "instruction" }, episode.instruction),
    findings(episode, player, [...main, ...rest]),
    h("div", { class: cameras && episode.plots.length ? "stage split" : "stage" }, cameras, h("div", { class: "stack" }, grid(main), rest.length > 0 && more)),
    details(episode),
    player.controls(),
  );
}

export function facts(episode) {
  const texts = [
    counted(episode.num_steps, "step"),
    episode.fps && `${number(episode.fps)} fps`,
    episode.total_reward != null && `return ${number(episode.total_reward)}`,
    episode.seed != null && `seed ${episode.seed}`,
    episode.complete === false && "incomplete",
    ...(episode.splits ?? []),
  ];
  return h("div", { class: "row facts" }, outcome(episode.success), h("span", { class: "muted" }, texts.filter(Boolean).join(" · ")));
}

function neighbours(position, list, signal) {
  if (!position) return null;
  const [previous, next] = [position.previous, position.next].map((id) => id && address("/episode", { id, ...list }));
  onKeys({ p: () => previous && go(previous), n: () => next && go(next) }, signal);
  return h(
    "nav",
    { class: "pager", "aria-label": "Episodes", title: "Keys: P and N" },
    linkButton(previous, "Previous"),
    link("/episodes", { ...list, page: position.page }, `${count(position.number)} of ${count(position.total)}`),
    linkButton(next, "Next"),
  );
}

function actions(episode, list, editable) {
  const { id, position } = episode;
  const mark = (success, label) => {
    const isSet = episode.success === success;
    const onclick = () => post("success", { id, success: isSet ? null : success }).then(refresh, report);
    return h("button", { onclick, "aria-pressed": String(isSet), title: isSet && "Remove the label" }, label);
  };
  async function remove() {
    const { pairs_dropped: pairs } = await post("delete", { id });
    toast(`Deleted ${id}${pairs ? ` and ${counted(pairs, "preference pair")}` : ""}.`);
    const other = position?.next ?? position?.previous;
    go(other ? address("/episode", { id: other, ...list }) : address("/episodes", list), { replace: true });
  }
  const dialog = h(
    "dialog",
    {},
    h("h2", {}, `Delete ${id}?`),
    h("p", {}, "Its preference pairs go with it. Earlier versions keep it, so ", h("code", {}, "rollmill rollback"), " can undo this."),
    h(
      "div",
      { class: "row" },
      h("button", { class: "last", onclick: () => dialog.close() }, "Cancel"),
      h("button", { class: "danger", onclick: () => (dialog.close(), remove().catch(report)) }, "Delete episode"),
    ),
  );
  return h(
    "div",
    { class: "row last" },
    linkButton(address("/compare", { a: id, ...list }), "Compare"),
    editable && [mark(true, "Success"), mark(false, "Failure"), h("button", { class: "danger", onclick: () => dialog.showModal() }, "Delete"), dialog],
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
