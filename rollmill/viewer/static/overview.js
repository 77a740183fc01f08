import { get } from "./api.js";
import { breakable, card, emptyState, h, link, meter, report, table } from "./dom.js";
import { NONE, columnType, count, counted, duration, number, percent, size, time } from "./format.js";
import { histogram } from "./histogram.js";

const RUNS_EVERY_MS = 5000;
const DATASETS_AT_FIRST = 20;

export async function overviewPage({ signal }) {
  const corpus = await get("overview", {}, signal);
  if (!corpus.episodes) return h("div", { class: "stack" }, nothingYet(corpus), runs(signal), history(corpus.commits));
  return h(
    "div",
    { class: "stack" },
    totals(corpus),
    runs(signal),
    h(
      "div",
      { class: "columns" },
      card("Episode length", histogram(corpus.histograms.num_steps, "num_steps")),
      card("Return", histogram(corpus.histograms.total_reward, "total_reward") ?? absent("No episode has rewards.")),
      card("Size by codec", codecs(corpus.codecs)),
    ),
    datasets(corpus.datasets),
    history(corpus.commits),
  );
}

const absent = (text) => h("p", { class: "absent" }, text);

function nothingYet({ corpus: url }) {
  const corpus = /^[\w@%+=:,./-]+$/.test(url) ? url : `'${url.replaceAll("'", "'\\''")}'`; // As a shell needs it.
  return emptyState(
    "No episodes yet",
    "Collect some, or convert a dataset, and reload this page.",
    h("code", {}, `rollmill collect CartPole-v1 ${corpus} --episodes 100`),
    h("code", {}, `rollmill convert SOURCE ${corpus}`),
  );
}

function totals(corpus) {
  const tile = (label, value, note) => h("div", { class: "card" }, h("dt", {}, label), h("dd", {}, value), h("dd", { class: "note" }, note));
  const pairs = corpus.pairs ? `, ${counted(corpus.pairs, "pair")}` : "";
  return h(
    "dl",
    { class: "totals" },
    tile("Episodes", link("/episodes", {}, count(corpus.episodes)), `in ${counted(corpus.datasets.length, "dataset")}${pairs}`),
    tile("Steps", count(corpus.steps), `${count(Math.round(corpus.steps / corpus.episodes))} per episode`),
    tile("Success rate", percent(corpus.success_rate), corpus.labelled ? `of ${count(corpus.labelled)} labelled` : "none labelled"),
    tile("Size", size(corpus.bytes), `in ${counted(corpus.shards, "shard")}`),
  );
}

function codecs(shares) {
  const total = shares.reduce((sum, share) => sum + share.bytes, 0) || 1;
  const row = ({ name, bytes }) => h("li", {}, h("span", {}, name), h("span", { class: "muted" }, size(bytes)), meter(bytes / total));
  return h("ul", { class: "shares" }, shares.map(row));
}

function datasets(all) {
  const rest = all.slice(DATASETS_AT_FIRST);
  const showRest = (event) => event.target.replaceWith(...rest.map((each) => dataset(each, false)));
  return card(
    "Datasets",
    all.slice(0, DATASETS_AT_FIRST).map((each) => dataset(each, all.length === 1)),
    rest.length > 0 && h("button", { onclick: showRest }, `Show ${count(rest.length)} more`),
  );
}

function dataset(facts, open) {
  const figures = [
    counted(facts.episodes, "episode"),
    counted(facts.steps, "step"),
    size(facts.bytes),
    facts.mean_return != null && `mean return ${number(facts.mean_return)}`,
    facts.returns_not_finite > 0 && `${counted(facts.returns_not_finite, "return")} left out as NaN or infinite`,
    facts.success_rate != null && `${percent(facts.success_rate)} success${facts.labelled < facts.episodes ? ` of ${count(facts.labelled)} labelled` : ""}`,
    ...Object.entries(facts.not_live).map(([state, episodes]) => `${count(episodes)} ${state}`),
  ];
  const columns = [
    { title: "Column", cell: (column) => breakable(column.name), class: "name" },
    { title: "Type", cell: columnType, class: "mono" },
    { title: "Stored as", cell: (column) => [column.codec, " ", column.lossy && h("span", { class: "tag" }, "lossy")], class: "wraps" },
    { title: "Size", cell: (column) => size(column.bytes), class: "number" },
  ];
  return h(
    "details",
    { class: "dataset", open },
    h("summary", {}, link("/episodes", { dataset: facts.name }, facts.name), h("span", { class: "muted" }, figures.filter(Boolean).join(" · "))),
    facts.source && h("p", { class: "muted" }, `From ${facts.source}`),
    table(columns, facts.columns),
  );
}

/** Collection runs that have not finished, kept up to date. */
function runs(signal) {
  const element = h("div", { hidden: true });
  const columns = [
    { title: "Dataset", cell: (run) => link("/episodes", { dataset: run.name }, run.name), class: "name" },
    { title: "State", cell: (run) => h("span", { class: run.state === "running" ? "tag good" : "tag warn" }, run.state) },
    { title: "Progress", cell: (run) => meter(run.done / run.episodes), class: "wide" },
    { title: "Episodes", cell: (run) => `${count(run.done)} of ${count(run.episodes)}`, class: "number" },
    { title: "Time left", cell: (run) => (run.seconds_left == null ? NONE : duration(run.seconds_left)), class: "number" },
  ];
  async function update() {
    const unfinished = (await get("runs", {}, signal)).filter((run) => run.state && run.done < run.episodes);
    element.hidden = !unfinished.length;
    element.replaceChildren(card("Runs in progress", table(columns, unfinished)));
    setTimeout(() => update().catch(report), RUNS_EVERY_MS);
  }
  update().catch(report);
  return element;
}

function history(commits) {
  const mark = (text, classes) => [" ", h("span", { class: classes }, text)];
  const change = ([name, value]) => `${name.replaceAll("_", " ")} ${typeof value === "number" ? count(value) : typeof value === "string" ? value : JSON.stringify(value)}`;
  const columns = [
    { title: "Version", cell: (commit) => [count(commit.version), commit.tags.map((tag) => mark(tag, "tag good")), commit.expired && mark("expired", "tag")] },
    { title: "Time", cell: (commit) => time(commit.time), class: "optional" },
    { title: "Operation", cell: (commit) => commit.operation },
    { title: "Changes", cell: (commit) => commit.note ?? Object.entries(commit.summary).map(change).join(", "), class: "wide muted optional" },
    { title: "Episodes", cell: (commit) => (commit.episodes == null ? NONE : count(commit.episodes)), class: "number" },
  ];
  const earlier = commits.at(-1).version;
  return card("History", table(columns, commits), earlier > 0 && h("p", { class: "muted" }, h("code", {}, "rollmill log"), ` shows the ${count(earlier)} before these.`));
}
