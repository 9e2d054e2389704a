// One request: a bar of where its time went, which unfolds to the figures behind it.

import { html, notice, showChanged } from "../page/dom.js";
import { clock, count, duration, percent, plural, speed, times } from "../page/format.js";
import { legend, promptFigure, tiles, timeFigure, verdict } from "../reply/figures.js";

const STAGES = {
  queue_ms: ["waiting", "Waiting"],
  prompt_ms: ["prefill", "Prefill"],
  predicted_ms: ["decoding", "Decoding"],
};
const OUTCOMES = { length: "hit its limit", cancelled: "stopped", error: "failed" };

export function millisecondsOf({ timings }) {
  return Object.keys(STAGES).reduce((sum, stage) => sum + timings[stage], 0);
}

export class RequestRow {
  #summary = html("summary");
  #details = html("div.request-figures");
  #request;
  element = html(
    "details.request",
    { ontoggle: () => this.#drawDetails() },
    this.#summary,
    this.#details,
  );

  /** All bars share a scale, on which `longest` is the whole width. */
  update(request, longest) {
    this.#request = request;
    this.element.style.setProperty("--longest", longest);
    showChanged(this.#summary, request, () => summary(request));
    this.#drawDetails();
  }

  #drawDetails() {
    if (this.element.open) showChanged(this.#details, this.#request, () => details(this.#request));
  }
}

function summary(request) {
  const { ended_at, model_name, key, outcome, timings, speculation } = request;
  const stages = Object.entries(STAGES).filter(([stage]) => timings[stage] > 0);
  const piece = ([stage, [series]]) =>
    html("span", { "data-series": series, style: { "--ms": timings[stage] } });
  const named = ([stage, [series, name]]) => [series, `${name} ${duration(timings[stage])}`];
  const prompt = timings.cache_n + timings.prompt_n;
  const cell = (name, main, below) =>
    html(`div.${name}`, html("span", main), html("span.muted", below));
  const state = ended_at ? OUTCOMES[outcome] : "running";
  return [
    cell(
      "who",
      [
        html("b", key ?? model_name),
        state && html("span.outcome", { "data-outcome": state }, state),
      ],
      [ended_at && clock(ended_at), key && model_name].filter(Boolean).join(" · "),
    ),
    html("div.meter", html("div.bar", stages.map(piece)), legend(stages.map(named))),
    cell(
      "prompt",
      `${count(prompt)} in`,
      prompt > 0 && `${percent(timings.cache_n / prompt)} cached`,
    ),
    cell(
      "output",
      `${count(timings.predicted_n)} out`,
      timings.predicted_per_second > 0 && `${speed(timings.predicted_per_second)} tokens/s`,
    ),
    speculation.drafts
      ? cell(
          "gain",
          `${times(speculation.estimated_speedup)} speedup`,
          `${percent(speculation.acceptance_rate)} accepted`,
        )
      : cell("gain", "No drafts"),
    missNotice(timings),
  ];
}

function details(request) {
  const { id, timings, speculation } = request;
  const drafters = Object.entries(speculation.by_drafter).map(
    ([name, { accepted_tokens, draft_tokens }]) =>
      html(
        "li",
        { "data-source": name },
        html("span.swatch"),
        `${name}: ${count(accepted_tokens)} of ${plural(draft_tokens, "draft token")} accepted`,
      ),
  );
  return [
    html(
      "div.stack",
      tiles(timings.predicted_per_second || null, speculation),
      speculation.drafts > 0 && verdict(speculation, true),
    ),
    speculation.overhead_ms > 0 &&
      html("div.stack", timeFigure(request), html("ul.legend", drafters)),
    html(
      "div.stack",
      request.ended_at && promptFigure(timings),
      html("p.checkpoint", `Request ${id}`),
    ),
  ];
}

/** Why a prompt that was sent before was computed again. */
function missNotice({ cache_miss }) {
  if (!cache_miss) return null;
  const { reason, token, where, tokens } = cache_miss;
  const why = {
    changed: `the client changed the prompt in ${where}, at token ${count(token)}`,
    evicted: "the cache no longer had them, or reading them back would have been slower",
    no_checkpoint: "the model's last checkpoint was further back",
    settings: "the model has since been loaded with other settings",
  }[reason];
  return notice(
    "warn",
    html("b", "Cache miss: "),
    `${plural(tokens, "token")} computed again, as ${why ?? reason}.`,
  );
}
