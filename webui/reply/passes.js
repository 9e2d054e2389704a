// One column for each pass through the model, as tall as the tokens that it yielded.

import { html, svg } from "../page/dom.js";
import { plural } from "../page/format.js";
import { describePass, sourceLegend } from "./sources.js";

// A short reply keeps narrow columns, and a plain one keeps low ones.
const LEAST_COLUMNS = 24;
const LEAST_HEIGHT = 8;
const MOST_COLUMNS = 150;

export function passesFigure(reply) {
  const passes = reply.passes.slice(-MOST_COLUMNS);
  const heights = passes.map((runs) => runs.reduce((sum, run) => sum + run.tokens, 0));
  const [width, height] = [
    Math.max(LEAST_COLUMNS, passes.length),
    Math.max(LEAST_HEIGHT, ...heights),
  ];
  const tokens = plural(reply.tokenIds.length, "token");
  const summary = `${tokens} in ${plural(reply.passes.length, "pass", "passes")}`;
  const frame = { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none" };
  const which =
    passes.length < reply.passes.length ? `The last ${MOST_COLUMNS}` : "A column a pass";
  return html(
    "figure.passes",
    html("figcaption", html("b", summary), html("span.muted", which)),
    svg(
      "svg",
      { ...frame, role: "img", "aria-label": summary },
      passes.map((runs, x) => column(runs, x, height)),
    ),
    sourceLegend(reply.runs),
  );
}

function column(runs, x, height) {
  let y = height;
  const pieces = runs.map(({ source, tokens }) => {
    y -= tokens;
    return svg("rect", { "data-source": source, x: x + 0.1, y, width: 0.8, height: tokens });
  });
  return svg(
    "g",
    { "data-pass": runs[0].pass },
    svg("title", describePass(runs)),
    svg("rect.lane", { x, y: 0, width: 1, height }),
    pieces,
  );
}

/** Pointing at a column lights up its tokens, and the other way round. */
export function linkPasses(element, reply) {
  function light(target) {
    for (const lit of element.querySelectorAll(".lit")) lit.classList.remove("lit");
    const pass = target?.closest("[data-pass]")?.dataset.pass;
    if (pass === undefined) return;
    if (target.matches(".token")) target.title = describePass(reply.passes[pass]);
    for (const part of element.querySelectorAll(`[data-pass="${pass}"]`)) part.classList.add("lit");
  }
  element.addEventListener("pointerover", (event) => light(event.target));
  element.addEventListener("pointerleave", () => light(null));
}
