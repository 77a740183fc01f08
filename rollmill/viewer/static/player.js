// One cursor for cameras and plots. It moves only when every camera has its frame, so they never drift apart.

import { h, onKeys } from "./dom.js";
import { count } from "./format.js";
import { remember } from "./navigation.js";

export const DEFAULT_FPS = 30;
const SPEEDS = [0.25, 0.5, 1, 2, 4];
const LONGEST_CATCH_UP_MS = 100; // After a longer wait for frames, play on from there rather than skip.
const REMEMBER_EVERY_MS = 400; // Browsers limit how often the address may change.

let speed = 1; // It carries over to the next episode.

export class Player {
  cameras = [];
  step = 0; // What is shown.
  #target = 0;
  #isSeeking = false;
  #playback = null;
  #listeners = [];
  #remembering = null;

  constructor(rows, fps, signal) {
    this.last = Math.max(0, rows - 1);
    this.fps = fps;
    this.signal = signal;
  }

  get isPlaying() {
    return this.#playback !== null;
  }

  watch(listener) {
    this.#listeners.push(listener);
    listener(this.step);
  }

  /** The step that is shown, or about to be. */
  get target() {
    return this.#target;
  }

  /** The player as an episode with another rate sees it: the same moment, counted in its own steps. */
  atRate(fps) {
    const ratio = (fps ?? DEFAULT_FPS) / (this.fps ?? DEFAULT_FPS);
    const own = (step) => Math.floor(step * ratio + 1e-6);
    const player = this;
    return {
      signal: this.signal,
      last: this.last * ratio,
      get step() {
        return own(player.step);
      },
      watch: (listener) => this.watch((step) => listener(own(step))),
      jump: (step) => this.jump(Math.ceil(Math.round(step) / ratio)),
      addCamera: (camera) => this.addCamera({ frame: (step, isPlaying) => camera.frame(own(step), isPlaying), draw: (frame) => camera.draw(frame) }),
    };
  }

  addCamera(camera) {
    this.cameras.push(camera);
  }

  /** Pauses, and shows a step. */
  jump(step) {
    this.#playback = null;
    this.#seek(step);
  }

  toggle() {
    if (this.isPlaying) return this.jump(this.#target);
    const playback = (this.#playback = {});
    let position = this.#target < this.last ? this.#target : 0;
    let before = performance.now();
    const tick = async () => {
      if (this.#playback !== playback || this.signal.aborted) return;
      const now = performance.now();
      position += (Math.min(now - before, LONGEST_CATCH_UP_MS) / 1000) * (this.fps ?? DEFAULT_FPS) * speed;
      before = now;
      if (position >= this.last) return this.jump(this.last);
      if (Math.floor(position) !== this.step) await this.#seek(Math.floor(position));
      requestAnimationFrame(tick);
    };
    this.#announce();
    tick();
  }

  async #seek(step) {
    this.#target = Math.max(0, Math.min(this.last, Math.round(step) || 0));
    if (this.#isSeeking) return; // The loop below goes on to the newest target.
    this.#isSeeking = true;
    do {
      const wanted = this.#target;
      const frames = await Promise.all(this.cameras.map((camera) => camera.frame(wanted, this.isPlaying)));
      this.cameras.forEach((camera, number) => camera.draw(frames[number]));
      this.step = wanted;
      this.#announce();
    } while (this.step !== this.#target && !this.signal.aborted);
    this.#isSeeking = false;
  }

  #announce() {
    for (const listener of this.#listeners) listener(this.step);
    this.#remembering ??= setTimeout(() => {
      this.#remembering = null;
      if (!this.signal.aborted) remember({ step: this.step || null });
    }, REMEMBER_EVERY_MS);
  }

  /** The bar with the play button and the timeline, and a `cutter`'s parts. It starts listening to the keyboard. */
  controls(cutter) {
    const move = (direction) => (event) => this.jump(this.#target + direction * (event.shiftKey ? 10 : 1));
    const keys = { ArrowLeft: move(-1), ArrowRight: move(1), Home: () => this.jump(0), End: () => this.jump(this.last) };
    onKeys({ ...keys, " ": () => this.toggle() }, this.signal);

    const play = h("button", { class: "play primary", title: "Play or pause (space)", onclick: () => this.toggle() });
    const timeline = h("input", { type: "range", min: 0, max: this.last, "aria-label": "Step", oninput: () => this.jump(+timeline.value) });
    const position = h("output", { "aria-live": "off" });
    const clock = h("span", { class: "clock optional" });
    const seconds = (step) => (this.fps ? `${(step / this.fps).toFixed(2)} s` : "");
    const steps = (step) => `step ${count(step)} / ${count(this.last)}`;
    // Room for the longest text, so that the timeline keeps its width.
    position.style.minWidth = `${steps(this.last).length * 0.85}ch`;
    clock.style.minWidth = `${seconds(this.last).length}ch`;
    this.watch((step) => {
      play.ariaLabel = this.isPlaying ? "Pause" : "Play";
      timeline.value = this.#target;
      position.textContent = steps(step);
      clock.textContent = seconds(step);
    });
    return h(
      "div",
      { class: "transport" },
      cutter?.tools,
      play,
      h("button", { "aria-label": "Step back", title: "Step back (←, or shift for ten)", onclick: move(-1) }, "‹"),
      h("button", { "aria-label": "Step forward", title: "Step forward (→, or shift for ten)", onclick: move(1) }, "›"),
      h("div", { class: "timeline" }, cutter?.band, timeline),
      position,
      clock,
      h(
        "select",
        { "aria-label": "Speed", onchange: (event) => this.#changeSpeed(event.target) },
        SPEEDS.map((value) => h("option", { value, selected: value === speed }, `${value}×`)),
      ),
    );
  }

  #changeSpeed(menu) {
    speed = +menu.value;
    menu.blur(); // Gives the keys back to the player.
  }
}
