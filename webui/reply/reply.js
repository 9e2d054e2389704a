// One streamed reply: its text, the source of each token, and the server's figures.

import { ApiError, stream, wasAborted } from "../server/api.js";
import { OVERFLOW, tooLongPart } from "./overflow.js";

export const MODEL = "model";

export class Reply {
  id = null;
  content = "";
  reasoning = "";
  // As generated, with the reasoning's tags and the whitespace that the server trims.
  raw = "";
  tokenIds = [];
  // Stretches of `raw` that one source wrote in one pass: { start, end, source, pass, tokens }.
  runs = [];
  // For each pass through the model, the runs that it yielded.
  passes = [];
  // While the prompt is read: { total, cache, processed, time_ms }.
  progress = null;
  finish = null;
  figures = null;
  error = null;
  errorCode = null;
  // What `tooLongPart` found, if the prompt did not fit.
  tooLong = null;
  speculating = true;
  // Tokens per second, as the browser timed them.
  pace = null;
  ended = false;
  #firstAt = 0;

  /** From a stored copy. One that was stored while it still ran was cut off by leaving the page. */
  static revive(stored) {
    const reply = Object.assign(new Reply(), stored);
    if (!reply.ended) Object.assign(reply, { ended: true, finish: reply.finish ?? "left" });
    return reply;
  }

  get answered() {
    return Boolean(this.content || this.reasoning);
  }

  /** Never throws: a failure is kept in `error`, beside the text that had come. */
  async receive(request, signal, onChunk) {
    try {
      const body = { ...request, token_sources: true, return_progress: true };
      for await (const chunk of stream("chat/completions", body, signal)) {
        this.#add(chunk);
        onChunk();
      }
      if (!this.finish) throw new ApiError("The reply was cut off.");
    } catch (error) {
      if (error.code === OVERFLOW) {
        this.tooLong = await tooLongPart(request, error.fault.n_ctx, signal);
      }
      if (wasAborted(error)) this.finish = "stopped";
      else [this.error, this.errorCode] = [error.message, error.code];
    }
    this.ended = true;
  }

  get tokensPerSecond() {
    return this.figures ? this.figures.timings.predicted_per_second || null : this.pace;
  }

  #add({ id, choices: [choice], timings, speculation, prompt_progress }) {
    this.id = id;
    this.progress = prompt_progress ?? this.progress;
    if (timings && speculation) this.figures = { timings, speculation };
    if (!choice) return;
    this.content += choice.delta.content ?? "";
    this.reasoning += choice.delta.reasoning_content ?? "";
    this.finish ??= choice.finish_reason;
    for (const token of choice.token_sources ?? []) this.#addToken(token);
  }

  #addToken({ id, text, source }) {
    this.#firstAt ||= performance.now();
    const seconds = (performance.now() - this.#firstAt) / 1000;
    if (seconds > 0.2) this.pace = this.tokenIds.length / seconds;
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
