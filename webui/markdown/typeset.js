// Code and formulas. Each shows as it was written, until the server has typeset it.

import { html, mathml, show } from "../page/dom.js";
import { post } from "../server/api.js";

// A block that is still being written is drawn anew sooner than this, and so is never sent.
const SETTLE_MS = 400;
const MOST_KEPT = 500;
const TAGS = new Set(
  `math mrow mi mn mo mtext mspace msub msup msubsup munder mover munderover mfrac msqrt mroot
  mtable mtr mtd mstyle mpadded mphantom`.split(/\s+/),
);
// Nothing that could link, style or place.
const ATTRIBUTES = new Set(
  `display displaystyle scriptlevel mathvariant stretchy fence form accent accentunder largeop
  movablelimits linethickness minsize maxsize lspace rspace width columnalign`.split(/\s+/),
);

// By request, since a block is drawn anew whenever its text grows.
const answers = new Map();
// One at a time, so that a long chat leaves the browser's connections to the replies.
let queue = Promise.resolve();

function whenTypeset(element, route, body, draw) {
  const key = JSON.stringify(body);
  if (answers.has(key)) return draw(answers.get(key));
  async function ask() {
    if (!element.isConnected) return;
    if (!answers.has(key)) answers.set(key, await post(`ui/${route}`, body));
    draw(answers.get(key));
    if (answers.size > MOST_KEPT) answers.delete(answers.keys().next().value);
  }
  const explain = (error) => (element.title = `Shown as it was written. ${error.message}`);
  setTimeout(() => (queue = queue.then(ask).catch(explain)), SETTLE_MS);
}

export function codeBlock({ lines, language }, write) {
  const element = html("code");
  function draw(stretches) {
    const rest = stretches.values();
    let [left, kind] = [0, null];
    const take = (wanted) => {
      if (!left) [left, kind] = rest.next().value ?? [Infinity, null];
      const taken = Math.min(left, wanted);
      left -= taken;
      return taken;
    };
    const drawLine = ({ text, at }, index) => {
      const nodes = index > 0 ? ["\n"] : [];
      if (index > 0) take(1);
      for (let start = at; start < at + text.length;) {
        const end = start + take(at + text.length - start);
        const written = write(start, end);
        start = end;
        nodes.push(kind ? html("span", { "data-syntax": kind }, written) : written);
      }
      return nodes;
    };
    show(element, lines.map(drawLine));
  }
  draw([]);
  const code = lines.map((line) => line.text).join("\n");
  if (language) whenTypeset(element, "highlight", { code, language }, draw);
  return element;
}

/** `written` are its nodes as it was written, marks included. */
export function formula(tex, display, written) {
  const element = html(display ? "span.formula.display" : "span.formula", written);
  // Its tokens are not its symbols, so their colours go into a strip beneath it.
  const stripe = (token) => {
    const piece = token.cloneNode();
    piece.style.flexGrow = token.textContent.length;
    return piece;
  };
  whenTypeset(element, "mathml", { tex, display }, (tree) => {
    const strip = html("span.strip", [...element.querySelectorAll(".token")].map(stripe));
    show(element, html("span", { title: tex }, mathElement(tree), strip));
  });
  return element;
}

function mathElement(node) {
  if (typeof node === "string") return node;
  const [tag, attributes, ...children] = node;
  // Browsers draw no menclose, which is what \boxed gives.
  const standIn = attributes.notation === "box" ? "mrow.boxed" : "mrow";
  const allowed = Object.entries(attributes).filter(([name]) => ATTRIBUTES.has(name));
  return mathml(
    TAGS.has(tag) ? tag : standIn,
    Object.fromEntries(allowed),
    children.map(mathElement),
  );
}
