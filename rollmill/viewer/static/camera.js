// A camera's frames, fetched in batches and drawn by number. A <video> could not be held to an exact frame.

import { getFrames } from "./api.js";
import { breakable, h } from "./dom.js";
import { brief } from "./format.js";

const BATCH = 16;
const BATCHES_AHEAD = 2;
const BATCHES_KEPT = 48;
const CRISP_BELOW = 160; // Pixels of height.

export class Camera {
  #batches = new Map(); // Oldest use first.
  #canvas;
  #problem = h("p", { class: "problem", hidden: true });

  constructor(id, facts, signal) {
    Object.assign(this, { id, facts, signal });
    const { name, width, height, colours } = facts;
    this.#canvas = h("canvas", { width, height, role: "img", "aria-label": name, class: height < CRISP_BELOW && "crisp" });
    const caption = h("figcaption", {}, h("span", {}, breakable(name)), colours ? scale(facts) : h("span", {}, `${width}×${height}`));
    this.element = h("figure", { class: "camera" }, this.#canvas, caption, this.#problem);
  }

  /** The picture at a step, or the last one after the end. A failure comes back as its error, and stops nothing else. */
  async frame(step, isPlaying) {
    const row = Math.min(step, this.facts.rows - 1);
    const first = row - (row % BATCH);
    try {
      const files = await this.#batch(first);
      for (let ahead = 1; ahead <= (isPlaying ? BATCHES_AHEAD : 1); ahead++) {
        if (first + ahead * BATCH < this.facts.rows) this.#batch(first + ahead * BATCH).catch(() => {});
      }
      return await createImageBitmap(files[row - first]);
    } catch (error) {
      if (!isPlaying) this.#batches.delete(first);
      return error;
    }
  }

  draw(frame) {
    const context = this.#canvas.getContext("2d");
    this.#problem.hidden = !(frame instanceof Error) || this.signal.aborted;
    if (frame instanceof Error) {
      this.#problem.textContent = frame.message;
      context.reset();
    } else {
      context.drawImage(frame, 0, 0, this.#canvas.width, this.#canvas.height);
      frame.close();
    }
  }

  #batch(start) {
    const files = this.#batches.get(start) ?? getFrames({ id: this.id, column: this.facts.name, start, count: BATCH }, this.signal);
    this.#batches.delete(start);
    this.#batches.set(start, files);
    if (this.#batches.size > BATCHES_KEPT) this.#batches.delete(this.#batches.keys().next().value);
    return files;
  }
}

function scale({ low, high, colours }) {
  const background = `linear-gradient(to right, ${colours.map((colour) => `rgb(${colour})`)})`;
  return h("span", { class: "scale" }, brief(low), h("i", { style: { background } }), brief(high));
}

/** All of an episode's cameras, following a player. */
export function cameraGrid(episode, player) {
  const cameras = episode.cameras.map((facts) => new Camera(episode.id, facts, player.signal));
  cameras.forEach((camera) => player.addCamera(camera));
  const across = cameras.length > 4 ? "three" : cameras.length > 1 ? "two" : "one";
  return cameras.length > 0 && h("div", { class: `cameras ${across}` }, cameras.map((camera) => camera.element));
}
