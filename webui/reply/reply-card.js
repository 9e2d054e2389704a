// A reply on the page: its text, coloured by source, beside its figures.

import { markdownIn } from "../markdown/render.js";
import { html, notice, show, showChanged } from "../page/dom.js";
import { refresh, statusOf } from "../server/state.js";
import { tiles, timeFigure, verdict } from "./figures.js";
import { linkPasses, passesFigure } from "./passes.js";
import { Reply } from "./reply.js";
import { tokenWriter } from "./sources.js";

// The browser may share its cores with the model whose speed it shows.
const REDRAW_MS = 120;
const ENDINGS = { stopped: "Stopped.", length: "The reply reached its length limit." };

export class ReplyCard {
  reply = new Reply();
  #request;
  #thoughts = html("div.markdown");
  #reasoning = html("details.reasoning", { hidden: true }, html("summary", "Reasoning"));
  #answer = html("div.markdown.answer");
  #remark = html("div.remark");
  #figures = html("aside.figures", { "aria-label": "Figures of this reply" });
  #drawThoughts = markdownIn(this.#thoughts);
  #drawAnswer = markdownIn(this.#answer);
  #thinking = false;

  constructor(title, request) {
    this.#request = request;
    this.#reasoning.append(this.#thoughts);
    const text = html("div.text", html("h2", title), this.#reasoning, this.#answer, this.#remark);
    this.element = html("article.reply.card", { "aria-busy": "true" }, text, this.#figures);
    linkPasses(this.element, this.reply);
  }

  /** `around` is given each redraw to run, so that a view can keep its place on the page. */
  async run(signal, around = (draw) => draw()) {
    let timer = null;
    const draw = () => {
      timer = null;
      around(() => this.#draw());
    };
    draw();
    await this.reply.receive(this.#request, signal, () => (timer ??= setTimeout(draw, REDRAW_MS)));
    clearTimeout(timer);
    await refresh();
    draw();
    this.element.ariaBusy = "false";
    return this.reply;
  }

  #draw() {
    const { reply } = this;
    const { raw, reasoning, content } = reply;
    const thoughtAt = raw.indexOf(reasoning);
    const answerAt = raw.indexOf(content, thoughtAt + reasoning.length);
    this.#drawThoughts(reasoning, tokenWriter(reply, reasoning, thoughtAt));
    this.#drawAnswer(content, tokenWriter(reply, content, answerAt));
    this.#reasoning.hidden = !reasoning;
    // Set only on a change, so that the reader's own choice stands in between.
    if (this.#thinking !== Boolean(reasoning && !content)) {
      this.#reasoning.open = this.#thinking = !this.#thinking;
    }
    const remark = this.#remarkText();
    showChanged(
      this.#remark,
      remark,
      () => remark && notice(reply.error ? "bad" : "plain", remark),
    );
    this.#drawFigures();
  }

  #remarkText() {
    const { error, finish, ended, passes } = this.reply;
    if (error || ended) return error ?? ENDINGS[finish] ?? null;
    if (passes.length) return null;
    const loaded = statusOf(this.#request.model)?.state === "ready";
    return loaded ? "Reading the prompt…" : "Loading the model…";
  }

  #drawFigures() {
    const { figures, tokensPerSecond, passes } = this.reply;
    const speculating =
      this.#request.speculative_config?.spec_type !== "none" &&
      statusOf(this.#request.model)?.info?.drafters.length !== 0;
    this.#figures.hidden = !passes.length;
    show(
      this.#figures,
      tiles(tokensPerSecond, figures?.speculation),
      figures && verdict(figures.speculation, speculating),
      passesFigure(this.reply),
      figures?.speculation.overhead_ms > 0 && timeFigure(figures),
    );
  }
}
