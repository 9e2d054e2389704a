// Shows where tokens came from: in the text, and in a legend.

import { html } from "../page/dom.js";
import { count, plural } from "../page/format.js";
import { MODEL } from "./reply.js";

const MEANINGS = new Map([
  [MODEL, "written by the model"],
  ["suffix", "copied from earlier text"],
  ["learned", "drafted from what the server has learned"],
  ["grammar", "forced by the grammar"],
  ["draft-simple", "drafted by the draft model"],
]);

function meaningOf(source) {
  if (MEANINGS.has(source)) return MEANINGS.get(source);
  if (source.startsWith("ngram")) return "drafted by an n-gram lookup";
  return source.startsWith("draft-") ? "drafted by a trained head" : "drafted";
}

export function describePass(runs) {
  const parts = runs.map((run) => `${plural(run.tokens, "token")} ${meaningOf(run.source)}`);
  return `Pass ${runs[0].pass + 1}: ${parts.join(", ")}`;
}

/** Returns `write(start, end)` for `text`, which stands at `offset` in the reply's raw text. */
export function tokenWriter(reply, text, offset) {
  if (offset < 0) return (start, end) => text.slice(start, end);
  return (start, end) => {
    const spans = [];
    for (let index = runAt(reply.runs, offset + start); start < end; index++) {
      const run = reply.runs[index];
      const until = Math.min(end, run.end - offset);
      const marks = { "data-source": run.source, "data-pass": run.pass };
      if (until > start) spans.push(html("span.token", marks, text.slice(start, until)));
      start = until;
    }
    return spans;
  };
}

function runAt(runs, position) {
  let [low, high] = [0, runs.length - 1];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (runs[middle].end > position) high = middle;
    else low = middle + 1;
  }
  return low;
}

export function sourceLegend(runs) {
  const tokens = new Map();
  for (const run of runs) tokens.set(run.source, (tokens.get(run.source) ?? 0) + run.tokens);
  const rows = [...tokens].sort((a, b) => b[1] - a[1]);
  return html(
    "ul.sources",
    rows.map(([source, number]) =>
      html(
        "li",
        { "data-source": source },
        html("span.swatch"),
        html("span", html("b", source), " ", html("span.muted", meaningOf(source))),
        html("span.amount", count(number)),
      ),
    ),
  );
}
