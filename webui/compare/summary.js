// What the runs of one prompt show, and why the figure may not be trusted.

import { html, notice } from "../page/dom.js";
import { count, plural, speed, times } from "../page/format.js";
import { meter } from "../reply/figures.js";

const SHORTEST_RUN_MS = 1000;
// How far the measured speedup may lie above its bound, and from the server's estimate.
const ABOVE_BOUND = 1.1;
const FROM_ESTIMATE = 1.3;

export function summary([off, on, learned], { model, disturbed }) {
  const drafting = learned ? [on, learned] : [on];
  const ratio = over(on, off);
  const doubts = cautions(off, on, ratio, disturbed);
  const fastest = Math.max(1e-9, ...[off, ...drafting].map((run) => run.tokensPerSecond));
  const bar = (label, series, { tokensPerSecond: value }) =>
    meter(label, `${speed(value)} tokens/s`, [[series, value / fastest]]);
  const differing = drafting.find((run) => String(run.tokenIds) !== String(off.tokenIds));
  return html(
    "div.card.summary",
    { "data-doubtful": doubts.length > 0 },
    html(
      "div.headline",
      html("b", { "data-figure": "ratio" }, times(ratio)),
      doubts.length ? "measured, but not reliable" : "measured speedup",
      html("div", `Model: ${model}`),
    ),
    html(
      "div.stack",
      bar("Speculation off", "plain", off),
      bar("Speculation on", "useful", on),
      learned && bar("With what it has learned", "useful", learned),
    ),
    html(
      "div.stack",
      agreement(off.tokenIds, (differing ?? on).tokenIds),
      learned && learnedGain(off, on, learned),
      doubts.map((sentence) => notice("warn", sentence)),
    ),
  );
}

function over({ tokensPerSecond: ours }, { tokensPerSecond: theirs }) {
  return ours && theirs ? ours / theirs : null;
}

/** It gives the passes too, since a count holds on a busy machine. */
function learnedGain(off, on, learned) {
  const supplied = learned.figures.speculation.by_drafter.learned?.accepted_tokens;
  if (!supplied) {
    return notice(
      "plain",
      html("b", "The learned drafter supplied no token."),
      " It learns from this key's chats, if the recipe runs it, and drafts only where that pays.",
    );
  }
  const isDoubtful = cautions(off, learned, over(learned, off), false).length > 0;
  return notice(
    isDoubtful ? "warn" : "plain",
    html("b", `The learned drafter supplied ${plural(supplied, "token")}.`),
    ` The third run took ${plural(learned.passes.length, "pass", "passes")} against the second's `,
    `${count(on.passes.length)}, at ${times(over(learned, on))} its speed. `,
    isDoubtful ? "Its time is not reliable, so compare again. " : "",
    "If it has seen this prompt answered, new text will gain less.",
  );
}

function cautions(off, on, ratio, disturbed) {
  const { tokenIds, passes, figures } = on;
  const shortest = Math.min(off.figures.timings.predicted_ms, figures.timings.predicted_ms);
  // The first token comes with the prefill, and a wider pass is never quicker than a plain one.
  const bound = Math.max(1, (tokenIds.length - 1) / Math.max(1, passes.length - 1));
  const estimate = figures.speculation.estimated_speedup;
  const uneven = "The machine was probably busier during one run. Compare again.";
  const found = [];
  if (disturbed) found.push("Other requests ran meanwhile, and took some of the time.");
  if (ratio > ABOVE_BOUND * bound) {
    const work = `${plural(tokenIds.length, "token")} in ${plural(passes.length, "pass", "passes")}`;
    found.push(`${work} can gain ${times(bound)} at most. ${uneven}`);
  } else if (ratio && Math.max(ratio / estimate, estimate / ratio) > FROM_ESTIMATE) {
    found.push(`The server estimated ${times(estimate)} from its own passes. ${uneven}`);
  }
  if (shortest < SHORTEST_RUN_MS)
    found.push("A run took under a second, which is too short to time.");
  return found;
}

function agreement(off, on) {
  let same = 0;
  while (same < off.length && off[same] === on[same]) same++;
  if (same === off.length && same === on.length) {
    return notice("good", html("b", "The texts match"), `, all ${plural(same, "token")}.`);
  }
  return notice(
    "warn",
    html("b", `The texts differ from token ${count(same + 1)}.`),
    " The model chose every token of both. A wider pass rounds differently, which can tip a near " +
      "tie; on a CPU, the recipe option batch_invariant prevents that.",
  );
}
