// Code, formulas, emphasis and links within one line. HTML is text, and an image is only a link to it.

import { html } from "../page/dom.js";
import { formula } from "./typeset.js";

// Marks that touch a word or a bracket on their outer side, or close after a slash, are arithmetic
// or a glob, as in a**2, (a)*(b) and src/**/x. CommonMark would swallow them.
const emphasis = (pattern) => new RegExp(String.raw`(?<![\w*)\]])${pattern.source}(?![\w(])`);

const MARKUP = new RegExp(
  [
    /\\\[(?<display>.+?)\\\]|\$\$(?<display2>[^$]+)\$\$/,
    /\\\((?<tex>.+?)\\\)/,
    // Pandoc's rule keeps $5 and $10 as they are. Nor are $HOME/$USER and ${a}${b} formulas.
    /(?<![\w$])\$(?<tex2>[^\s${](?:[^$`]*[^\s$`/:=,(\\-])?)\$(?![\w{])/,
    // A bracket keeps its backslash: it may begin a formula, or be part of a regular expression.
    /\\(?<escaped>[\\`*_~|#>$])/,
    /(?<ticks>`{1,3})(?<code>[^`].*?)\k<ticks>/,
    emphasis(/\*\*(?<strong>[^\s*](?:.*?\S)??\*?|\*\S.*?\*)(?<!\/)\*\*/),
    emphasis(/(?<!\/)\*(?<em>[^\s*](?:[^*]*?[^\s*])?)(?<![/,])\*/),
    // __init__ and snake_case are commoner here than emphasis written with two underscores.
    emphasis(/_(?<em2>[^\s_](?:[^_]*?[^\s_])?)_/),
    emphasis(/~~(?<del>\S.*?)~~/),
    // Both parts may hold a pair of brackets, as in [a[0]](https://…/Heap_(data_structure)).
    /!?\[(?<label>(?:[^[\]]|\[[^[\]]*\])+)\]\((?<address>https?:\/\/(?:[^\s()]|\([^\s()]*\))+)\)/,
    // Punctuation at its end belongs to the sentence, and so does a bracket that it did not open.
    /(?<!\w)(?<bare>https?:\/\/(?:[^\s()<>[\]"`，。、）]|\([^\s()]*\))+(?<![.,;:!?*_~']))/,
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
  if (groups.label)
    return link(groups.address, (groups.label.includes("://") ? literal : nested)("label"));
  if (groups.bare) return link(groups.bare, literal("bare"));
  const display = groups.display ?? groups.display2;
  const tex = display ?? groups.tex ?? groups.tex2;
  if (tex) return formula(tex, Boolean(display), write(...indices[0].map((column) => at + column)));
  const name = Object.keys(WRAPPERS).find((each) => groups[each]);
  return html(WRAPPERS[name], nested(name));
}

function link(address, label) {
  return html("a", { href: address, title: address, rel: "noreferrer", target: "_blank" }, label);
}
