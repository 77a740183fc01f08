import { address } from "./navigation.js";

async function request(url, options) {
  let response;
  try {
    response = await fetch(url, options);
  } catch (error) {
    throw error.name === "AbortError" ? error : new Error("The viewer does not answer. Is `rollmill view` still running?");
  }
  if (!response.ok) throw new Error((await response.json()).error);
  return response;
}

export async function get(name, params, signal) {
  return (await request(address(`/api/${name}`, params), { signal })).json();
}

let lastPost = Promise.resolve();

/** Resolves once every change that was asked for so far has been answered. */
export const settled = () => lastPost;

/** Changes go one after another. `body` may be a function, for one that depends on the reply to the last. */
export function post(name, body = {}, onReply = () => {}) {
  const reply = lastPost.then(async () => {
    const text = JSON.stringify(typeof body === "function" ? body() : body);
    const result = await (await request(`/api/${name}`, { method: "POST", headers: { "Content-Type": "application/json" }, body: text })).json();
    onReply(result);
    return result;
  });
  lastPost = reply.catch(() => {});
  return reply;
}

/** Edits an episode, which the server refuses unless it is still the one that was shown. */
export function change(name, episode, values = {}) {
  const body = () => ({ id: episode.id, seen: [episode.revision], ...values });
  return post(name, body, (reply) => {
    episode.revision = reply.revision ?? episode.revision;
    if (reply.changed) dispatchEvent(new CustomEvent("committed", { detail: reply.version }));
  });
}

/** Picture files, which arrive end to end, each after its size. */
export async function getFrames(params, signal) {
  const bytes = await (await request(address("/api/frames", params), { signal })).arrayBuffer();
  const files = [];
  for (let at = 0; at < bytes.byteLength; at += 4 + files.at(-1).size) {
    files.push(new Blob([new Uint8Array(bytes, at + 4, new DataView(bytes).getUint32(at, true))]));
  }
  return files;
}
