// Axes, columns and lines, drawn at the size at which they are shown so that text stays sharp.

import { svg } from "../page/dom.js";

const HEIGHT = 220;
const MARGIN = { top: 10, right: 10, bottom: 38, left: 44 };
const WIDEST_COLUMN = 28;

/**
 * `x` is { min, max, ticks, title, write? } and `y` is { max, write? }.
 * `marks(scale)` draws the data; `scale.x` and `scale.y` turn values into pixels.
 */
export function plot({ width, label, x, y, marks }) {
  const yTicks = roundTicks(y.max);
  const [left, right] = [MARGIN.left, width - MARGIN.right];
  const [top, bottom] = [MARGIN.top, HEIGHT - MARGIN.bottom];
  const scale = {
    x: (value) => left + ((value - x.min) / (x.max - x.min)) * (right - left),
    y: (value) => bottom - (value / yTicks.at(-1)) * (bottom - top),
    yMax: yTicks.at(-1),
  };
  const text = (anchor, across, down, content) =>
    svg("text", { x: across, y: down, "text-anchor": anchor }, content);
  return svg(
    "svg.plot",
    { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": label },
    yTicks.map((tick) => [
      svg("line.grid", { x1: left, x2: right, y1: scale.y(tick), y2: scale.y(tick) }),
      text("end", left - 8, scale.y(tick) + 4, (y.write ?? String)(tick)),
    ]),
    x.ticks.map((tick) => text("middle", scale.x(tick), bottom + 16, (x.write ?? String)(tick))),
    text("middle", (left + right) / 2, HEIGHT - 4, x.title),
    marks(scale),
  );
}

/** From 0 to at least `max`, in about four steps of 1, 2 or 5 times a power of ten. */
export function roundTicks(max) {
  const rough = (max || 1) / 5;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const length = Math.ceil((max || 1) / step - 1e-9) + 1;
  return Array.from({ length }, (_, index) => Number((index * step).toPrecision(6)));
}

/** `parts` are [series, value], stacked from the axis upward. */
export function column(scale, x, parts, title) {
  const width = Math.min(WIDEST_COLUMN, 0.76 * (scale.x(1) - scale.x(0)));
  const across = { x: scale.x(x) - width / 2, width };
  let total = 0;
  const pieces = parts.map(([series, value]) => {
    total += value;
    const height = scale.y(0) - scale.y(value);
    return svg("rect", { "data-series": series, ...across, y: scale.y(total), height });
  });
  const lane = { ...across, y: scale.y(scale.yMax), height: scale.y(0) - scale.y(scale.yMax) };
  return svg("g.column", svg("title", title), svg("rect.lane", lane), pieces);
}

export function line(scale, series, points) {
  const path = points.map(([x, y]) => `${scale.x(x)},${scale.y(y)}`).join(" ");
  return svg("polyline", { "data-series": series, points: path });
}

export function dot(scale, series, [x, y], title) {
  const place = { "data-series": series, cx: scale.x(x), cy: scale.y(y), r: 3.5 };
  return svg("circle", place, svg("title", title));
}
