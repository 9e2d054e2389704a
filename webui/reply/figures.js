// What speculation gained and what it cost, in figures and in a sentence.

import { html, notice } from "../page/dom.js";
import { count, duration, percent, plural, speed, times } from "../page/format.js";

export const PHASES = { draft: "Drafting", verify: "Rejected tokens", rollback: "Rollback" };

// The speedup is an estimate, so a few percent either way count as even.
const LOSING = 0.97;
const PAYING = 1.05;

/** `speculation` is absent until the server has reported on the reply. */
export function tiles(tokensPerSecond, speculation) {
  const tile = (name, label, value, meaning) =>
    html("div", { title: meaning }, html("dt", label), html("dd", { "data-figure": name }, value));
  return html(
    "dl.tiles",
    tile("speed", "Tokens per second", speed(tokensPerSecond), "From the first token to the last."),
    tile(
      "overhead",
      "Speculation overhead",
      percent(speculation?.overhead_ratio),
      "The share of decode time spent drafting, verifying rejected tokens and rolling back.",
    ),
    tile(
      "acceptance",
      "Acceptance",
      percent(speculation?.acceptance_rate),
      "The share of draft tokens that the model accepted.",
    ),
    tile(
      "speedup",
      "Estimated speedup",
      times(speculation?.estimated_speedup),
      "The time that plain decoding would have taken, over the time that this took.",
    ),
  );
}

export function verdict(
  { drafts, estimated_speedup: speedup, acceptance_rate: rate },
  speculating,
) {
  const say = (tone, ...text) => html("div.verdict", notice(tone, text));
  if (!speculating && !drafts) return say("plain", "Speculation is off: one token a pass.");
  if (speedup >= PAYING) {
    return say("good", `Speculation is paying: about ${percent(1 - 1 / speedup)} less time.`);
  }
  const cause = drafts
    ? `${percent(rate)} of the draft tokens were accepted.`
    : "No draft was worth verifying.";
  if (speedup >= LOSING) {
    return say("plain", `Speculation is not paying here, and costs next to nothing. ${cause}`);
  }
  return say(
    "warn",
    `Speculation is not paying: this took about ${percent(1 / speedup - 1)} longer than plain `,
    `decoding would have. ${cause} If that is usual for your work, choose another mode.`,
  );
}

export function promptFigure({ cache_n, prompt_n, prompt_ms }) {
  const total = cache_n + prompt_n;
  if (!total) return null;
  return html(
    "figure.time.prompt",
    meter(`Prompt of ${plural(total, "token")}`, duration(prompt_ms), [
      ["cached", cache_n / total],
      ["plain", prompt_n / total],
    ]),
    legend([
      ["cached", `Cached ${count(cache_n)}`],
      ["plain", `Computed ${count(prompt_n)}`],
    ]),
  );
}

export function prefillFigure({ total, cache, processed, time_ms }) {
  const left = processed > cache && ((total - processed) * time_ms) / (processed - cache);
  const said = [
    `Reading the prompt: ${count(processed)} of ${plural(total, "token")}`,
    cache > 0 && `${count(cache)} cached`,
    left > 1000 && `about ${duration(left)} left`,
  ];
  const bar = html("progress", { max: total, value: processed, "aria-label": "Prefill" });
  return html("div.prefill.muted", said.filter(Boolean).join(", "), bar);
}

/** The share of decode time that each phase of the overhead took. */
export function overheadShares({ overhead_ratio, overhead_ms, overhead_ms_by_phase }) {
  return Object.keys(PHASES).map((phase) => [
    phase,
    overhead_ms ? (overhead_ratio * overhead_ms_by_phase[phase]) / overhead_ms : 0,
  ]);
}

export function timeFigure({ timings, speculation }) {
  const taken = timings.predicted_ms;
  const plain = taken * speculation.estimated_speedup;
  const spent = [["useful", 1 - speculation.overhead_ratio], ...overheadShares(speculation)];
  const names = { useful: "Useful work", ...PHASES };
  const longest = Math.max(taken, plain);
  const parts = spent.map(([series, share]) => [series, (share * taken) / longest]);
  return html(
    "figure.time",
    meter("Plain decoding, estimated", duration(plain), [["plain", plain / longest]]),
    meter("This reply", duration(taken), parts),
    legend(spent.map(([series, share]) => [series, `${names[series]} ${duration(share * taken)}`])),
  );
}

/** `parts` are [series, share of the full width]. */
export function meter(label, value, parts) {
  const piece = ([series, share]) =>
    html("span", { "data-series": series, style: { width: `${100 * share}%` } });
  return html(
    "div.meter",
    html("span", label),
    html("b", value),
    html("div.bar", parts.map(piece)),
  );
}

export function legend(entries) {
  const item = ([series, text]) => html("li", { "data-series": series }, html("span.swatch"), text);
  return html("ul.legend", entries.map(item));
}
