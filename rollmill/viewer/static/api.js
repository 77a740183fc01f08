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

export async function post(name, body = {}) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  return (await request(`/api/${name}`, options)).json();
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
