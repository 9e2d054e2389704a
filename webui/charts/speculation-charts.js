// Each `draw` takes a model's status and its requests, oldest first and the running ones last, and
// gives nothing while there is no data.

import { duration, percent, plural, speed } from "../page/format.js";
import { PHASES, overheadShares } from "../reply/figures.js";
import { column, dot, line, plot, roundTicks } from "./plot.js";

const LEAST_SLOTS = 12;
const MOST_POSITIONS = 64;
const asPercent = (share) => `${Number((100 * share).toPrecision(3))}%`;

export const SPECULATION_CHARTS = [
  {
    title: "Speed",
    about: "Tokens per second of each recent request.",
    legend: [
      ["plain", "Plain decoding, estimated"],
      ["useful", "Gained"],
      ["lost", "Lost"],
    ],
    empty: "Send a request to see its speed.",
    draw: speedChart,
  },
  {
    title: "Speculation overhead",
    about: "The share of each request's decode time that yielded no token.",
    legend: Object.entries(PHASES),
    empty: "Send a request to see its overhead.",
    draw: overheadChart,
  },
  {
    title: "Acceptance by position",
    about: "How many drafts were accepted up to their first, second, third… token.",
    legend: [["useful", "Share of all drafts"]],
    empty: "No draft token has been accepted yet.",
    draw: acceptanceChart,
  },
  {
    title: "Cost curve",
    about: "Milliseconds for a pass on this machine. The flatter, the cheaper a draft token.",
    legend: [
      ["useful", "All rows in one pass"],
      ["plain", "A pass for each row"],
    ],
    empty: "Load the model to measure it.",
    draw: costChart,
  },
];

function requestColumns({ width, requests }, label, y, partsOf, titleOf) {
  if (!requests.length) return null;
  const slots = Math.max(LEAST_SLOTS, requests.length);
  const clock = (place) => {
    const { ended_at } = requests[place - 1];
    return ended_at
      ? new Date(1000 * ended_at).toLocaleTimeString([], { timeStyle: "short" })
      : "now";
  };
  const every = Math.ceil(slots / (width / 110));
  const ticks = requests.map((_, index) => index + 1).filter((place) => (place - 1) % every === 0);
  const heights = requests.map((each) => partsOf(each).reduce((sum, [, value]) => sum + value, 0));
  return plot({
    width,
    label: `${label} of ${plural(requests.length, "request")}. The latest: ${titleOf(requests.at(-1))}`,
    x: { min: 0.4, max: slots + 0.6, ticks, write: clock, title: "Requests, oldest first" },
    y: { ...y, max: Math.max(y.max, ...heights) },
    marks: (scale) =>
      requests.map((each, at) => column(scale, at + 1, partsOf(each), titleOf(each))),
  });
}

function speedChart(data) {
  const speeds = ({ timings, speculation }) => [
    timings.predicted_per_second,
    timings.predicted_per_second / (speculation.estimated_speedup || 1),
  ];
  function partsOf(request) {
    const [real, plain] = speeds(request);
    return [
      ["plain", Math.min(real, plain)],
      [real > plain ? "useful" : "lost", Math.abs(real - plain)],
    ];
  }
  function titleOf(request) {
    const [real, plain] = speeds(request).map(speed);
    return `${real} tokens/s, against an estimated ${plain} without speculation`;
  }
  return requestColumns(data, "Speed", { max: 1 }, partsOf, titleOf);
}

function overheadChart(data) {
  const partsOf = ({ speculation }) => overheadShares(speculation);
  const titleOf = (request) =>
    partsOf(request)
      .map(([phase, share]) => `${PHASES[phase]} ${percent(share)}`)
      .join(", ");
  return requestColumns(data, "Overhead", { max: 0.1, write: asPercent }, partsOf, titleOf);
}

function acceptanceChart({ width, status }) {
  const { drafts, accepted_per_position: counts = [] } = status?.totals.speculation ?? {};
  const rates = counts.slice(0, MOST_POSITIONS).map((accepted) => accepted / drafts);
  if (!rates.length) return null;
  const slots = Math.max(LEAST_SLOTS, rates.length);
  const ticks = [1, ...roundTicks(slots).filter((tick) => tick > 1 && tick <= slots)];
  const titleOf = (rate, at) =>
    `Position ${at + 1}: ${percent(rate)} of ${plural(drafts, "draft")}`;
  return plot({
    width,
    label: `Acceptance by position. ${rates.slice(0, 4).map(titleOf).join(". ")}`,
    x: { min: 0.4, max: slots + 0.6, ticks, title: "Position in the draft" },
    y: { max: 1, write: asPercent },
    marks: (scale) =>
      rates.map((rate, at) => column(scale, at + 1, [["useful", rate]], titleOf(rate, at))),
  });
}

function costChart({ width, status }) {
  const curve = status?.load.cost_curve ?? [];
  const mostRows = Math.max(8, (status?.speculative_config?.draft_max ?? 0) + 1);
  const points = curve.filter(([rows]) => rows <= mostRows).map(([rows, s]) => [rows, 1000 * s]);
  if (points.length < 2) return null;
  const [[, single], [widest]] = [points[0], points.at(-1)];
  const titleOf = ([rows, ms]) =>
    `${plural(rows, "row")}: ${duration(ms)}, the time of ${(ms / single).toFixed(1)} single passes`;
  function marks(scale) {
    const lastRow = Math.min(widest, scale.yMax / single);
    return [
      line(scale, "plain", [
        [1, single],
        [lastRow, lastRow * single],
      ]),
      line(scale, "useful", points),
      points.map((point) => dot(scale, "useful", point, titleOf(point))),
    ];
  }
  const ticks = [1, ...roundTicks(widest).filter((tick) => tick > 1 && tick <= widest)];
  return plot({
    width,
    label: `Cost curve. ${titleOf(points[0])}. ${titleOf(points.at(-1))}`,
    x: { min: 0, max: widest + 0.5, ticks, title: "Rows: one token and the draft tokens after it" },
    y: { max: 1.2 * Math.max(...points.map(([, ms]) => ms)) },
    marks,
  });
}
