// The server's public API. Addresses are relative, so the page also works behind a path prefix.

import { recall } from "../page/storage.js";

export class ApiError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

export async function get(route) {
  return (await send(route, {})).json();
}

export async function post(route, body) {
  return (await send(route, { method: "POST", body: JSON.stringify(body) })).json();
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
      if (data.error) throw new ApiError(data.error.message ?? data.error);
      yield data;
    }
  }
}

export function wasAborted(error) {
  return error.name === "AbortError";
}

async function send(route, request) {
  const headers = { "Content-Type": "application/json" };
  const key = recall("key");
  // A header holds bytes, and the server compares the key's UTF-8.
  if (key)
    headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await reach(fetch(`v1/${route}`, { ...request, headers }));
  if (response.ok) return response;
  const fault = await response.json().catch(() => null);
  const message = fault?.error?.message ?? `The server answered ${response.status}.`;
  throw new ApiError(message, response.status);
}

async function reach(promise) {
  try {
    return await promise;
  } catch (error) {
    throw wasAborted(error) ? error : new ApiError("The server cannot be reached.");
  }
}
