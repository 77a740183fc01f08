// A column over time, with the player's cursor and the values under it. It loads when it first takes up space.

import { get } from "./api.js";
import { breakable, h, report } from "./dom.js";
import { brief, digitsFor, number } from "./format.js";

const COLOURS = ["#4c6ef5", "#f76707", "#12b886", "#e64980", "#9c5fe6", "#e0a800", "#15aabf", "#74b816", "#a9714b", "#868e96"];
const KEYS_AT_FIRST = 8;
const MARGIN = 6;
const EXACT_ROWS = 500; // Of a thinned plot, fetched together.
const LONG_VALUE = 9; // Characters.

const colour = (line) => COLOURS[line % COLOURS.length];

export class Plot {
  #data;
  #only = null; // The one line that is shown, if the user picked one.
  #digits;
  #exact = new Map(); // By first row: lines, or null while they are on their way.
  #shades = [];
  #canvas = h("canvas");
  #cursor = h("div", { class: "cursor" });
  #limits = [h("span", { class: "limit high" }), h("span", { class: "limit low" })];

  constructor(id, facts, player) {
    Object.assign(this, { id, facts, player });
    const { name, type, size, labels, kind } = facts;
    this.values = labels.map(() => h("span", { class: "value" }));
    this.keys = labels.map((label, line) =>
      h(
        "button",
        { title: `Show only ${label}`, onclick: () => this.#isolate(line) },
        h("i", { style: { background: colour(line) } }),
        h("span", { class: "label" }, label),
        this.values[line],
      ),
    );
    const scrub = (event) => event.buttons === 1 && player.jump((event.offsetX / this.area.clientWidth) * player.last);
    this.area = h("div", { class: "area", onpointerdown: scrub, onpointermove: scrub }, this.#canvas, this.#limits, this.#cursor);
    const part = size > labels.length ? `first ${labels.length} of ${type}` : type;
    const isNamed = labels.some((label) => label.length > 5);
    this.element = h(
      "section",
      { class: "card plot", "aria-label": name },
      h("header", {}, h("h3", {}, breakable(name)), h("span", { class: "muted mono" }, part), size === 1 && kind !== "text" && this.values[0]),
      kind === "text" ? h("p", {}, this.values[0]) : this.area,
      size > 1 && h("div", { class: isNamed ? "legend named" : "legend" }, abridged(this.keys)),
    );
    let loading;
    const observer = new ResizeObserver(() => {
      if (this.element.checkVisibility()) (loading ??= this.#load()).then(() => this.#draw(), report);
    });
    observer.observe(this.element);
    player.signal.addEventListener("abort", () => observer.disconnect());
  }

  /** Shades the steps of a finding. */
  mark({ steps, message }) {
    for (const [start, stop] of steps) {
      const [left, right] = [Math.max(0, start - 0.5), Math.min(this.player.last, stop - 0.5)].map((step) => this.#percent(step));
      this.area.prepend(h("div", { class: "marked", title: message, style: { left: `${left}%`, width: `${right - left}%` } }));
    }
  }

  /** Dims the steps that a trim would take away, and shows where a split would cut. */
  preview(first, last, cuts) {
    const shade = (classes, from, to) => h("div", { class: classes, style: { left: `${this.#percent(from)}%`, right: `${100 - this.#percent(to)}%` } });
    this.#shades.forEach((element) => element.remove());
    this.#shades = [shade("dropped", 0, first), shade("dropped", last, this.player.last), ...cuts.map((step) => shade("cut", step, step))];
    this.area.append(...this.#shades);
  }

  #percent(step) {
    return (100 * step) / (this.player.last || 1);
  }

  #fetch(params) {
    return get("series", { id: this.id, column: this.facts.name, ...params }, this.player.signal);
  }

  async #load() {
    this.#data = await this.#fetch();
    const { rows, lines } = this.#data;
    this.#data.points = lines.map((values) => values.map((value) => (value === null ? null : +value)));
    const ranges = this.#data.points.map(range);
    this.#digits = ranges.map(([low, high]) => digitsFor(low, high, rows));
    const isLong = ranges.some((ends, line) => this.#digits[line] > LONG_VALUE || Math.max(...ends.map(Math.abs)) >= 1e7);
    this.element.querySelector(".legend")?.classList.toggle("long", isLong);
    this.player.watch((step) => this.#follow(step));
  }

  #follow(step) {
    const { rows, stride, lines } = this.#data;
    const show = (source, row) => this.values.forEach((cell, line) => (cell.textContent = number(source[line][row], this.#digits[line])));
    this.#cursor.style.left = `${this.#percent(step)}%`;
    if (stride === 1 || step >= rows) return show(lines, stride === 1 ? step : -1);
    const first = step - (step % EXACT_ROWS);
    const exact = this.#exact.get(first);
    show(exact ?? lines, exact ? step - first : -1);
    const wanted = [first, first + EXACT_ROWS].filter((row) => row < rows);
    for (const [row, held] of this.#exact) if (held && !wanted.includes(row)) this.#exact.delete(row);
    const missing = wanted.find((row) => !this.#exact.has(row));
    if (missing === undefined || [...this.#exact.values()].includes(null)) return; // One request at a time.
    this.#exact.set(missing, null);
    this.#fetch({ row: missing, count: EXACT_ROWS }).then((reply) => {
      this.#exact.set(missing, reply.lines);
      this.#follow(this.player.step);
    }, report);
  }

  #isolate(line) {
    this.#only = this.#only === line ? null : line;
    this.keys.forEach((key, other) => key.classList.toggle("dimmed", this.#only !== null && other !== line));
    this.#draw();
  }

  #draw() {
    if (this.facts.kind === "text") return;
    const { stride, points } = this.#data;
    const shown = [...points.entries()].filter(([line]) => this.#only === null || line === this.#only);
    const [low, high] = range(shown.flatMap(([, values]) => values));
    this.#limits[0].textContent = high > low && brief(high) === brief(low) ? `+${brief(high - low)}` : brief(high);
    this.#limits[1].textContent = low === high ? "" : brief(low);

    const { clientWidth: width, clientHeight: height } = this.area;
    Object.assign(this.#canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const context = this.#canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(context, { lineWidth: shown.length > 8 ? 1 : 1.5, lineJoin: "round", lineCap: "round" });
    const x = (point) => (width * this.#percent(stride === 1 ? point : (point * stride) / 2)) / 100;
    const y = (value) => MARGIN + (height - 2 * MARGIN) * (high > low ? (high - value) / (high - low) : 0.5);
    for (const [line, values] of shown) {
      context.beginPath();
      values.forEach((value, point) => {
        if (!Number.isFinite(value)) return;
        const before = values[point - 1];
        if (!Number.isFinite(before)) context.moveTo(x(point) - 0.1, y(value));
        else if (this.facts.kind === "steps") context.lineTo(x(point), y(before));
        context.lineTo(x(point), y(value));
      });
      context.strokeStyle = colour(line);
      context.stroke();
    }
  }
}

function abridged(keys) {
  if (keys.length <= KEYS_AT_FIRST + 1) return keys;
  const rest = keys.slice(KEYS_AT_FIRST);
  const showRest = (event) => event.target.replaceWith(...rest);
  return [keys.slice(0, KEYS_AT_FIRST), h("button", { class: "all", onclick: showRest }, `${rest.length} more…`)];
}

function range(values) {
  const finite = values.filter(Number.isFinite);
  return finite.length ? [finite.reduce((a, b) => Math.min(a, b)), finite.reduce((a, b) => Math.max(a, b))] : [null, null];
}

/** Plots of an episode: actions, observations and reward as `main`, and all others as `rest`. */
export function plotsOf(episode, player) {
  const plots = episode.plots.map((facts) => new Plot(episode.id, facts, player));
  const under = (root) => plots.filter((plot) => plot.facts.name.split("/")[0] === root);
  const main = ["action", "observation", "reward"].flatMap(under);
  return { main, rest: plots.filter((plot) => !main.includes(plot)) };
}
