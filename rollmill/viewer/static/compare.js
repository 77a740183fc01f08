// Two episodes side by side on one cursor. With --edit, a vote goes into the corpus's preference pairs.

import { get, post } from "./api.js";
import { cameraGrid } from "./camera.js";
import { breakable, emptyState, h, keyButton, link, onKeys, report, toast } from "./dom.js";
import { facts } from "./episode.js";
import { count, number } from "./format.js";
import { address, go, listOf, remember } from "./navigation.js";
import { DEFAULT_FPS, Player } from "./player.js";
import { plotsOf } from "./plot.js";

const CHOICES = [
  ["a", "A is better", "1"],
  ["tie", "About equal", "2"],
  ["b", "B is better", "3"],
];

export async function comparePage({ params, corpus, signal }) {
  const list = listOf(params);
  const pair = params.a && params.b ? { a: params.a, b: params.b } : await get("pair", { a: params.a, ...list }, signal);
  if (!pair) return emptyState("Nothing to compare", "Comparing takes at least two episodes.");
  remember(pair);
  const [votes, ...episodes] = await Promise.all([get("votes", pair, signal), ...[pair.a, pair.b].map((id) => get("episode", { id }, signal))]);
  const rateOf = (episode) => episode.fps ?? DEFAULT_FPS;
  const fps = Math.max(...episodes.map(rateOf));
  const last = Math.max(...episodes.map((episode) => Math.ceil(((episode.rows - 1) * fps) / rateOf(episode))));
  const player = new Player(last + 1, episodes.some((episode) => episode.fps) ? fps : null, signal);
  const sides = episodes.map((episode, number) => side("AB"[number], episode, player.atRate(episode.fps)));
  player.jump(+params.step);
  const [a, b] = episodes;
  const next = a.dataset === b.dataset ? { ...list, dataset: a.dataset } : list;
  const shown = { ...pair, seen: [a.revision, b.revision] };
  return h("div", { class: "stack" }, ballot(shown, votes, next, corpus.editable, signal), h("div", { class: "sides" }, sides), player.controls());
}

function side(letter, episode, player) {
  const position = h("span", { class: "muted own-step" });
  player.watch((step) => (position.textContent = step < episode.rows ? `step ${count(step)}` : "ended"));
  return h(
    "section",
    { class: "side", "aria-label": `Episode ${letter}` },
    h(
      "div",
      {},
      h("h2", {}, h("span", { class: "letter" }, letter), link("/episode", { id: episode.id }, breakable(episode.id)), position),
      facts(episode),
      episode.instruction && h("p", {}, episode.instruction),
    ),
    cameraGrid(episode, player) || h("div"),
    h("div", { class: "plots" }, plotsOf(episode, player).main.map((plot) => plot.element)),
  );
}

function ballot(pair, votes, list, editable, signal) {
  const another = () => go(address("/compare", list));
  let hasVoted = false; // A double click or a held key is one vote.
  async function vote(winner) {
    if (hasVoted) return;
    hasVoted = true;
    try {
      await post("vote", { ...pair, winner });
      toast("Vote saved.");
      if (!signal.aborted) another();
    } catch (error) {
      hasVoted = false;
      report(error);
    }
  }
  const choices = editable ? CHOICES : [];
  const keys = choices.map(([winner, , key]) => [key, (event) => event.repeat || vote(winner)]);
  onKeys({ n: another, ...Object.fromEntries(keys) }, signal);
  return h(
    "div",
    { class: "row ballot" },
    choices.map(([winner, label, key]) => keyButton(label, key, () => vote(winner), winner !== "tie" && "primary")),
    !editable && h("span", { class: "muted" }, "To vote, start the viewer with ", h("code", {}, "--edit"), "."),
    votes.a + votes.b > 0 && h("span", { class: "muted" }, `Votes so far: A ${number(votes.a)}, B ${number(votes.b)}`),
    keyButton("Another pair", "N", another, "last"),
  );
}
