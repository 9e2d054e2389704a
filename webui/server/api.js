// The server's public API. Addresses are relative, so the page also works behind a path prefix.

import { recall } from "../page/storage.js";

// A server that takes longer over a look-up counts as hung.
const PATIENCE_MS = 5000;
// For those that read the disk, or ask Hugging Face.
const LONG_PATIENCE_MS = 60_000;

export class ApiError extends Error {
  /** `fault` is the server's error object. Without one, the request may have had its effect. */
  constructor(message, status = 0, fault = null) {
    super(message);
    this.status = status;
    this.fault = fault;
    this.code = fault?.code ?? null;
  }
}

export async function get(route, { key, patience = PATIENCE_MS } = {}) {
  const response = await send(route, { signal: AbortSignal.timeout(patience) }, key);
  return reach(response.json());
}

export function lookUp(route, query = {}) {
  return get(`${route}?${new URLSearchParams(query)}`, { patience: LONG_PATIENCE_MS });
}

export async function listCheckpoints() {
  return (await lookUp("checkpoints")).data;
}

/** A file's bare name means the one in the server's model folders. Other text stays as it is. */
export async function checkpointMeant(typed) {
  if (!/^[^/\\:]+\.gguf$/i.test(typed)) return typed;
  const found = (await listCheckpoints()).filter(({ file }) => file === typed);
  if (found.length === 1) return found[0].checkpoint;
  const names = found.map((each) => each.checkpoint).join(" and ");
  const message = found.length
    ? `Several files have this name. Give one in full: ${names}.`
    : `No file named ${typed} is in the server's model folders.`;
  throw new ApiError(message, 0, { code: "model_not_found" });
}

export async function post(route, body, signal) {
  const response = await send(route, { method: "POST", body: JSON.stringify(body), signal });
  return reach(response.json());
}

/** Yields the data of each server-sent event. An error event is thrown. */
export async function* stream(route, body, signal) {
  const request = { method: "POST", body: JSON.stringify({ ...body, stream: true }), signal };
  const reader = (await send(route, request)).body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { done, value } = await reach(reader.read());
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (!line.startsWith("data: ") || line === "data: [DONE]") continue;
      const data = JSON.parse(line.slice("data: ".length));
      if (data.error) throw new ApiError(data.error.message ?? data.error, 0, data.error);
      yield data;
    }
  }
}

export function wasAborted(error) {
  return error.name === "AbortError";
}

async function send(route, request, key = recall("key")) {
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, and the server compares the key's UTF-8.
  if (key)
    headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await reach(fetch(`v1/${route}`, { ...request, headers }));
  if (response.ok) return response;
  const fault = await response.json().catch(() => null);
  const message = fault?.error?.message ?? `The server answered ${response.status}.`;
  throw new ApiError(message, response.status, fault?.error);
}

async function reach(promise) {
  try {
    return await promise;
  } catch (error) {
    if (wasAborted(error)) throw error;
    const hung = error.name === "TimeoutError";
    throw new ApiError(hung ? "The server does not answer." : "The server cannot be reached.");
  }
}
