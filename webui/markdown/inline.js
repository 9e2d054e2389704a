// Code, emphasis and links within one line. HTML is text, and an image is only a link to it.

import { html } from "../page/dom.js";

// Marks that touch a word or a bracket on their outer side, or close after a slash, are arithmetic
// or a glob, as in a**2, (a)*(b) and src/**/x. CommonMark would swallow them.
const emphasis = (pattern) => new RegExp(String.raw`(?<![\w*)\]])${pattern.source}(?![\w(])`);

const MARKUP = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|[\]#>])/,
    /(?<ticks>`{1,3})(?<code>[^`].*?)\k<ticks>/,
    emphasis(/\*\*(?<strong>[^\s*](?:.*?\S)??\*?|\*\S.*?\*)(?<!\/)\*\*/),
    emphasis(/(?<!\/)\*(?<em>[^\s*](?:[^*]*?[^\s*])?)(?<![/,])\*/),
    // __init__ and snake_case are commoner here than emphasis written with two underscores.
    emphasis(/_(?<em2>[^\s_](?:[^_]*?[^\s_])?)_/),
    emphasis(/~~(?<del>\S.*?)~~/),
    // Both parts may hold a pair of brackets, as in [a[0]](https://…/Heap_(data_structure)).
    /!?\[(?<label>(?:[^[\]]|\[[^[\]]*\])+)\]\((?<address>https?:\/\/(?:[^\s()]|\([^\s()]*\))+)\)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "dg",
);
const WRAPPERS = { strong: "strong", em: "em", em2: "em", del: "del" };

/** `write(start, end)` gives the nodes for that stretch of the whole text. */
export function inline({ text, at }, write) {
  const nodes = [];
  let done = 0;
  for (const match of text.matchAll(MARKUP)) {
    nodes.push(write(at + done, at + match.index), marked(match, at, write));
    done = match.index + match[0].length;
  }
  return [...nodes, write(at + done, at + text.length)];
}

function marked({ groups, indices }, at, write) {
  const literal = (name) => write(...indices.groups[name].map((column) => at + column));
  const nested = (name) => inline({ text: groups[name], at: at + indices.groups[name][0] }, write);
  if (groups.escaped) return literal("escaped");
  if (groups.code) return html("code", literal("code"));
  if (groups.label) {
    const link = {
      href: groups.address,
      title: groups.address,
      rel: "noreferrer",
      target: "_blank",
    };
    return html("a", link, nested("label"));
  }
  const name = Object.keys(WRAPPERS).find((each) => groups[each]);
  return html(WRAPPERS[name], nested(name));
}
