// Marks on the timeline: the first and the last step to keep, and cuts between them. Without cuts they make a trim.

import { change } from "./api.js";
import { confirmation, h, keyButton, onKeys, toast } from "./dom.js";
import { count, counted } from "./format.js";
import { address, go } from "./navigation.js";

const stepsOf = ([start, stop]) => (stop - start > 1 ? `steps ${count(start)}–${count(stop - 1)}` : `step ${count(start)}`);

export class Cutter {
  #start = 0;
  #stop;
  #cuts = []; // Each is the first step of a piece.
  #summary = h("span", { class: "muted", role: "status" });
  #apply = keyButton("Trim…", "Enter", () => this.#ask(), "primary");
  #reset = keyButton("Clear marks", "Esc", () => this.#clear());

  constructor(episode, player, plots, list) {
    Object.assign(this, { episode, player, plots, list });
    const here = (mark) => () => {
      mark(player.target);
      this.#show();
    };
    const [start, end, cut] = [(step) => this.#startAt(step), (step) => this.#endAt(step), (step) => this.#toggleCut(step)].map(here);
    onKeys({ i: start, o: end, c: cut, Enter: () => this.#ask(), Escape: () => this.#clear() }, player.signal);
    const buttons = [keyButton("Start here", "I", start), keyButton("End here", "O", end), keyButton("Cut here", "C", cut)];
    this.tools = h("div", { class: "row cutting" }, buttons, this.#summary, this.#apply, this.#reset);
    this.band = h("div", { class: "band" });
    this.#clear();
  }

  /** The pieces, each from a start to before a stop. */
  get #spans() {
    const edges = [this.#start, ...this.#innerCuts, this.#stop];
    return edges.slice(1).map((stop, number) => [edges[number], stop]);
  }

  get #innerCuts() {
    return [...new Set(this.#cuts)].filter((step) => this.#start < step && step < this.#stop).sort((a, b) => a - b);
  }

  get #isMarked() {
    return this.#spans.length > 1 || this.#stop - this.#start < this.episode.num_steps;
  }

  #startAt(step) {
    this.#start = Math.min(step, this.episode.num_steps - 1);
    if (this.#stop <= this.#start) this.#stop = this.episode.num_steps;
  }

  #endAt(step) {
    this.#stop = Math.min(step + 1, this.episode.num_steps);
    if (this.#stop <= this.#start) this.#start = 0;
  }

  #toggleCut(step) {
    if (step <= this.#start || step >= this.#stop) toast("A cut goes after the first step that is kept, and no later than the last.");
    else if (this.#cuts.includes(step)) this.#cuts = this.#cuts.filter((other) => other !== step);
    else this.#cuts.push(step);
  }

  #clear() {
    [this.#start, this.#stop, this.#cuts] = [0, this.episode.num_steps, []];
    this.#show();
  }

  #show() {
    const { last } = this.player;
    const end = this.#stop === this.episode.num_steps ? last : this.#stop - 1;
    const percent = (step) => `${(100 * step) / last}%`;
    const handle = (title, step, move, classes = "handle") =>
      h("div", { class: classes, title, style: { left: percent(step) }, onpointerdown: (event) => this.#drag(event, move) });
    const cutHandle = (step) => {
      const number = this.#cuts.indexOf(step);
      return handle("Cut", step, (to) => (this.#cuts[number] = to), "handle cut");
    };
    this.band.replaceChildren(
      h("div", { class: "kept", style: { left: percent(this.#start), width: percent(end - this.#start) } }),
      handle("Start", this.#start, (step) => this.#startAt(Math.min(step, this.#stop - 1))),
      handle("End", end, (step) => this.#endAt(Math.max(step, this.#start))),
      ...this.#innerCuts.map(cutHandle),
    );
    for (const plot of this.plots) plot.preview(this.#start, end, this.#innerCuts);
    const pieces = this.#spans.length;
    const kept = `Keeps ${stepsOf([this.#start, this.#stop])}${pieces > 1 ? ` in ${pieces} pieces` : ""}`;
    this.#summary.textContent = this.#isMarked ? kept : "";
    this.#apply.firstChild.textContent = pieces > 1 ? "Split…" : "Trim…";
    this.#apply.hidden = this.#reset.hidden = !this.#isMarked;
  }

  /** The cameras follow the handle. */
  #drag(event, move) {
    const dragging = new AbortController();
    const follow = ({ clientX }) => {
      const { left, width } = this.band.getBoundingClientRect();
      const step = Math.round(Math.max(0, Math.min(1, (clientX - left) / width)) * this.player.last);
      move(step);
      this.player.jump(step);
      this.#show();
    };
    this.band.setPointerCapture(event.pointerId);
    this.band.addEventListener("pointermove", follow, { signal: dragging.signal });
    this.band.addEventListener("lostpointercapture", () => dragging.abort(), { signal: dragging.signal });
  }

  #ask() {
    if (!this.#isMarked) return;
    this.player.jump(this.player.target);
    if (this.#spans.length > 1) this.#askToSplit();
    else this.#askToTrim();
  }

  #askToTrim() {
    const { id, num_steps: steps } = this.episode;
    const [span] = this.#spans;
    const gone = counted(steps - span[1] + span[0], "step");
    confirmation(`Trim ${id}?`, h("p", {}, `It keeps ${stepsOf(span)}, with its id and labels, and loses ${gone}.`), "Trim episode", async () => {
      await change("trim", this.episode, { start: span[0], stop: span[1] });
      this.#open(id, `Trimmed ${gone} from ${id}.`);
    });
  }

  #askToSplit() {
    const { id, instruction } = this.episode;
    const spans = this.#spans;
    const fields = spans.map((span) => h("input", { type: "text", placeholder: instruction ?? "Instruction", "aria-label": `Instruction for ${stepsOf(span)}` }));
    const content = [
      h("p", {}, "These pieces take its place. Each keeps its labels, and its instruction unless you type another."),
      h("div", { class: "pieces" }, spans.map((span, number) => [h("span", {}, stepsOf(span)), fields[number]])),
    ];
    confirmation(`Split ${id}?`, content, "Split episode", async () => {
      const { ids } = await change("split", this.episode, { spans: spans.map((span, number) => [...span, fields[number].value.trim() || null]) });
      this.#open(ids[0], `Split ${id} into ${counted(ids.length, "episode")}.`);
    });
  }

  #open(id, message) {
    toast(message);
    if (!this.player.signal.aborted) go(address("/episode", { id, ...this.list }), { replace: true });
  }
}
