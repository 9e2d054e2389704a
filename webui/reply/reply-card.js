// A reply on the page: its text, coloured by source, beside its figures.

import { markdownIn } from "../markdown/render.js";
import { inFormWords } from "../page/words.js";
import { copyButton } from "../page/clipboard.js";
import { button, html, notice, show, showChanged } from "../page/dom.js";
import { refresh, requestOf, statusOf } from "../server/state.js";
import { prefillFigure, promptFigure, tiles, timeFigure, verdict } from "./figures.js";
import { linkPasses, passesFigure } from "./passes.js";
import { tokenWriter } from "./sources.js";

// The browser may share its cores with the model whose speed it shows.
const REDRAW_MS = 120;
// The server lists a stopped request once the model's step has ended.
const LOOK_UP_WAITS_MS = [100, 300, 1000, 3000, 10_000];
const ENDINGS = {
  stopped: "Stopped.",
  left: "The page was closed before this reply ended.",
  length: "The reply reached Max tokens, or the end of the model's context.",
};
const NARROW = matchMedia("(width < 58rem)");

NARROW.addEventListener("change", () => {
  for (const details of document.querySelectorAll(".figures > details"))
    details.open = !NARROW.matches;
});

export class ReplyCard {
  // For the view's own buttons.
  tools = html("span.tools");
  #reply;
  #explain;
  #request = null;
  #thoughts = html("div.markdown");
  #reasoning = html("details.reasoning", { hidden: true }, html("summary", "Reasoning"));
  #answer = html("div.markdown.answer");
  #raw = html("pre.raw", { hidden: true });
  #remark = html("div.remark");
  #rawSwitch = button("Raw", () => this.#switchRaw(), { class: "quiet", "aria-pressed": "false" });
  #ownTools = html("span.tools");
  #tiles = html("div");
  #more = html("div.stack");
  #figures = html("aside.figures", { "aria-label": "Figures of this reply" }, this.#tiles);
  #drawThoughts = markdownIn(this.#thoughts);
  #drawAnswer = markdownIn(this.#answer);
  #thinking = false;

  /** `explain(reply)` may give something better to show than a failed reply's message. */
  constructor(title, reply, explain = () => null) {
    this.#reply = reply;
    this.#explain = explain;
    this.#reasoning.append(this.#thoughts);
    const copy = copyButton("Copy the reply", () => (this.#raw.hidden ? reply.content : reply.raw));
    this.#ownTools.append(copy, this.#rawSwitch);
    const summary = html("summary", "Passes and time");
    this.#figures.append(html("details", { open: !NARROW.matches }, summary, this.#more));
    const parts = [this.#reasoning, this.#answer, this.#raw, this.#remark];
    const text = html(
      "div.text",
      html("h2", title),
      parts,
      html("footer", this.#ownTools, this.tools),
    );
    this.element = html("article.reply.card", text, this.#figures);
    linkPasses(this.element, reply);
    this.#draw();
  }

  /** `onDraw` is called after each redraw, of which the last may come after this has resolved. */
  async run(request, signal, onDraw = () => {}) {
    const reply = this.#reply;
    let timer = null;
    const draw = () => {
      clearTimeout(timer);
      timer = null;
      const drafters = statusOf(request.model)?.info?.drafters;
      reply.speculating =
        request.speculative_config?.spec_type !== "none" && drafters?.length !== 0;
      this.#draw();
      onDraw();
    };
    this.#request = request;
    draw();
    await reply.receive(request, signal, () => (timer ??= setTimeout(draw, REDRAW_MS)));
    draw();
    // Not awaited, so that Stop does not depend on the server.
    this.#completeFigures().then(draw);
  }

  async #completeFigures() {
    const reply = this.#reply;
    await refresh();
    if (reply.figures || reply.finish !== "stopped" || !reply.passes.length) return;
    for (const wait of LOOK_UP_WAITS_MS) {
      reply.figures = requestOf(reply.id, "recent") ?? null;
      if (reply.figures) return;
      await new Promise((resume) => setTimeout(resume, wait));
      await refresh();
    }
  }

  #switchRaw() {
    this.#raw.hidden = !this.#raw.hidden;
    this.#rawSwitch.ariaPressed = String(!this.#raw.hidden);
    this.#draw();
  }

  #draw() {
    const reply = this.#reply;
    this.element.ariaBusy = String(!reply.ended);
    this.#ownTools.hidden = !reply.answered;
    this.#drawText();
    const { error, finish, progress, passes } = reply;
    const loaded = statusOf(this.#request?.model)?.state === "ready";
    showChanged(this.#remark, [error, reply.ended, finish, progress, loaded, !passes.length], () =>
      this.#remarkOn(reply, loaded),
    );
    this.#drawFigures();
  }

  #drawText() {
    const reply = this.#reply;
    const { raw, reasoning, content } = reply;
    const asRaw = !this.#raw.hidden;
    this.#answer.hidden = asRaw;
    this.#reasoning.hidden = asRaw || !reasoning;
    if (asRaw)
      return showChanged(this.#raw, raw.length, () => tokenWriter(reply, raw, 0)(0, raw.length));
    const thoughtAt = raw.indexOf(reasoning);
    const answerAt = raw.indexOf(content, thoughtAt + reasoning.length);
    this.#drawThoughts(reasoning, tokenWriter(reply, reasoning, thoughtAt));
    this.#drawAnswer(content, tokenWriter(reply, content, answerAt));
    // Set only on a change, so that the reader's own choice stands in between.
    if (this.#thinking !== Boolean(reasoning && !content)) {
      this.#reasoning.open = this.#thinking = !this.#thinking;
    }
  }

  #remarkOn(reply, loaded) {
    if (reply.error) return this.#explain(reply) ?? notice("bad", inFormWords(reply.error));
    if (reply.ended) {
      const ending = ENDINGS[reply.finish] ?? (!reply.answered && "The model wrote nothing.");
      return ending && notice("plain", ending);
    }
    if (reply.passes.length) return null;
    if (reply.progress) return prefillFigure(reply.progress);
    return notice("plain", loaded ? "Waiting for the model…" : "Loading the model…");
  }

  #drawFigures() {
    const reply = this.#reply;
    const { figures, passes } = reply;
    const soFar = figures ?? requestOf(reply.id, "running");
    this.#figures.hidden = !passes.length;
    show(this.#tiles, tiles(reply.tokensPerSecond, soFar?.speculation));
    showChanged(this.#more, [reply.tokenIds.length, figures, reply.speculating], () => [
      figures && verdict(figures.speculation, reply.speculating),
      passesFigure(reply),
      figures?.speculation.overhead_ms > 0 && timeFigure(figures),
      figures && promptFigure(figures.timings),
    ]);
  }
}
