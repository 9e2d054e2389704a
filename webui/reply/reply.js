// One streamed reply: its text, the source of each token, and the server's figures.

import { ApiError, stream, wasAborted } from "../server/api.js";

export const MODEL = "model";

export class Reply {
  content = "";
  reasoning = "";
  // As generated, with the reasoning's tags and the whitespace that the server trims.
  raw = "";
  tokenIds = [];
  // Stretches of `raw` that one source wrote in one pass: { start, end, source, pass, tokens }.
  runs = [];
  // For each pass through the model, the runs that it yielded.
  passes = [];
  finish = null;
  figures = null;
  error = null;
  ended = false;
  #firstAt = 0;
  #latestAt = 0;

  /** Never throws: a failure is kept in `error`, beside the text that had come. */
  async receive(request, signal, onChunk) {
    try {
      const body = { ...request, token_sources: true };
      for await (const chunk of stream("chat/completions", body, signal)) {
        this.#add(chunk);
        onChunk();
      }
      if (!this.finish) throw new ApiError("The reply was cut off.");
    } catch (error) {
      if (wasAborted(error)) this.finish = "stopped";
      else this.error = error.message;
    }
    this.ended = true;
  }

  /** Timed by the browser, until the server's own figure arrives. */
  get tokensPerSecond() {
    if (this.figures) return this.figures.timings.predicted_per_second || null;
    const seconds = (this.#latestAt - this.#firstAt) / 1000;
    return seconds > 0.2 ? (this.tokenIds.length - 1) / seconds : null;
  }

  #add({ choices: [choice], timings, speculation }) {
    if (timings) this.figures = { timings, speculation };
    this.content += choice.delta.content ?? "";
    this.reasoning += choice.delta.reasoning_content ?? "";
    this.finish ??= choice.finish_reason;
    for (const token of choice.token_sources ?? []) this.#addToken(token);
  }

  #addToken({ id, text, source }) {
    this.#latestAt = performance.now();
    this.#firstAt ||= this.#latestAt;
    let run = this.runs.at(-1);
    // A pass yields the draft tokens that it accepted, and then one token of the model's own.
    if (!run || run.source === MODEL) this.passes.push([]);
    if (run?.source !== source || source === MODEL) {
      run = { start: this.raw.length, end: 0, source, pass: this.passes.length - 1, tokens: 0 };
      this.runs.push(run);
      this.passes.at(-1).push(run);
    }
    this.raw += text;
    this.tokenIds.push(id);
    run.end = this.raw.length;
    run.tokens++;
  }
}
