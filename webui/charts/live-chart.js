// Tokens per second as they are written, from the differences between polls of the totals.

import { svg } from "../page/dom.js";
import { speed } from "../page/format.js";
import { plot } from "./plot.js";

const WINDOW_SECONDS = 120;
// The counts arrive in reports about half a second apart, so a shorter span would be mostly noise.
const LEAST_SPAN_SECONDS = 1.8;

// By model, oldest first: { time, tokens, accepted }.
const samples = new Map();

export const LIVE_CHART = {
  title: "Now",
  about: "Tokens per second over the last two minutes, all requests together.",
  legend: [
    ["plain", "Written by the model"],
    ["useful", "Accepted from drafts"],
  ],
  empty: "Nothing was written in the last two minutes.",
  live: true,
  draw,
};

export function recordTotals({ time, models }) {
  for (const { model_name, totals } of models) {
    const now = {
      time,
      tokens: totals.completion_tokens,
      accepted: totals.speculation.accepted_tokens,
    };
    // The counts start again when the server does.
    const isKept = (each) => each.time > time - WINDOW_SECONDS && each.tokens <= now.tokens;
    const kept = (samples.get(model_name) ?? []).filter(isKept);
    const isDue = !kept.length || time - kept.at(-1).time >= LEAST_SPAN_SECONDS;
    samples.set(model_name, isDue ? [...kept, now] : kept);
  }
}

/** { from, to, all, accepted }: seconds relative to the newest sample, and tokens per second. */
export function ratesOf(model) {
  const list = samples.get(model) ?? [];
  return list.slice(1).map((sample, index) => {
    const before = list[index];
    const rate = (key) => (sample[key] - before[key]) / (sample.time - before.time);
    const [from, to] = [before, sample].map(({ time }) => time - list.at(-1).time);
    return { from, to, all: rate("tokens"), accepted: Math.min(rate("accepted"), rate("tokens")) };
  });
}

function draw({ width, rates }) {
  const active = rates.filter((rate) => rate.all > 0);
  if (!active.length) return null;
  const column = (scale, { from, to, all, accepted }) => {
    const across = { x: scale.x(from), width: 0.88 * (scale.x(to) - scale.x(from)) };
    const piece = (series, low, high) =>
      svg("rect", {
        "data-series": series,
        ...across,
        y: scale.y(high),
        height: scale.y(low) - scale.y(high),
      });
    const title = svg("title", `${speed(all)} tokens/s, ${speed(accepted)} of them from drafts`);
    return svg(
      "g.column",
      title,
      piece("plain", 0, all - accepted),
      piece("useful", all - accepted, all),
    );
  };
  const ticks = [-120, -90, -60, -30, 0];
  return plot({
    width,
    label: `Now: ${speed(rates.at(-1).all)} tokens/s`,
    x: {
      min: -WINDOW_SECONDS,
      max: 0,
      ticks,
      write: (tick) => String(-tick),
      title: "Seconds ago",
    },
    y: { max: Math.max(...active.map((rate) => rate.all)) },
    marks: (scale) => active.map((rate) => column(scale, rate)),
  });
}
