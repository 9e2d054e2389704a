// Draws a growing Markdown text.

import { copyButton } from "../page/clipboard.js";
import { html } from "../page/dom.js";
import { parseBlocks } from "./blocks.js";
import { inline } from "./inline.js";
import { codeBlock, formula } from "./typeset.js";

/** Returns `draw(text, write)`. Finished blocks are kept, and a selection in them with them. */
export function markdownIn(element) {
  let drawn = [];
  return (text, write) => {
    const blocks = parseBlocks(text);
    const sources = blocks.map((block) => text.slice(block.start, block.end));
    let kept = 0;
    while (kept < drawn.length && drawn[kept] === sources[kept]) kept++;
    while (element.children.length > kept) element.lastChild.remove();
    for (const block of blocks.slice(kept)) element.append(drawBlock(block, write));
    drawn = sources;
  };
}

function drawBlock(block, write) {
  const within = (blocks) => blocks.map((inner) => drawBlock(inner, write));
  const row = (tag, cells) =>
    html(
      "tr",
      cells.map((cell) => html(tag, inline(cell, write))),
    );
  const joined = (draw) => block.lines.map((line, index) => [index > 0 && "\n", draw(line)]);
  switch (block.kind) {
    case "code": {
      const copy = copyButton("Copy the code", () => block.lines.map((l) => l.text).join("\n"));
      return html(
        "pre",
        { "data-language": block.language || null },
        copy,
        codeBlock(block, write),
      );
    }
    case "formula":
      return html(
        "p",
        formula(
          block.tex,
          true,
          joined(({ text, at }) => write(at, at + text.length)),
        ),
      );
    case "heading":
      // The page's own headings take the first two levels.
      return html(`h${Math.min(6, block.level + 2)}`, inline(block.line, write));
    case "rule":
      return html("hr");
    case "quote":
      return html("blockquote", within(block.blocks));
    case "list": {
      const items = block.items.map((item) => html("li", within(item)));
      return html(block.first ? "ol" : "ul", { start: block.first }, items);
    }
    case "table": {
      const body = html(
        "tbody",
        block.rows.map((cells) => row("td", cells)),
      );
      return html("div.scrolls", html("table", html("thead", row("th", block.head)), body));
    }
    default:
      return html(
        "p",
        joined((line) => inline(line, write)),
      );
  }
}
