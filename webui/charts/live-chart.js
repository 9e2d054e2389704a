// Tokens per second as they are written, from the differences between polls of the totals.
// For the time before the page was looking, each request counts at its average speed.

import { svg } from "../page/dom.js";
import { speed } from "../page/format.js";
import { plot } from "./plot.js";

const WINDOW_SECONDS = 120;
// The counts arrive in reports about half a second apart, so a shorter span would be mostly noise.
const SPAN_SECONDS = 1.8;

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
    // The last span grows until it is long enough.
    if (kept.length > 1 && kept.at(-1).time - kept.at(-2).time < SPAN_SECONDS) kept.pop();
    samples.set(model_name, [...kept, now]);
  }
}

/** { from, to, all, accepted }: seconds relative to now, and tokens per second. */
export function ratesOf(model, { time, recent, running }) {
  const polled = samples.get(model) ?? [];
  const start = polled[0]?.time ?? time;
  const requests = [...recent, ...running].filter((each) => each.model_name === model);
  const spans = Math.floor((start - time + WINDOW_SECONDS) / SPAN_SECONDS);
  const earlier = Array.from({ length: spans + 1 }, (_, index) =>
    writtenBy(start - (spans - index) * SPAN_SECONDS, requests, time),
  );
  return [earlier, polled].flatMap((list) =>
    list.slice(1).map((sample, index) => {
      const before = list[index];
      const seconds = Math.max(SPAN_SECONDS, sample.time - before.time);
      const rate = (key) => (sample[key] - before[key]) / seconds;
      const [from, to] = [before.time - time, sample.time - time];
      return {
        from,
        to,
        all: rate("tokens"),
        accepted: Math.min(rate("accepted"), rate("tokens")),
      };
    }),
  );
}

function writtenBy(time, requests, now) {
  const sample = { time, tokens: 0, accepted: 0 };
  for (const { ended_at, timings } of requests) {
    const left = (1000 * ((ended_at ?? now) - time)) / Math.max(1, timings.predicted_ms);
    const share = Math.min(1, Math.max(0, 1 - left));
    sample.tokens += share * timings.predicted_n;
    sample.accepted += share * timings.draft_n_accepted;
  }
  return sample;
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
