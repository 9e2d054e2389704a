// Splits Markdown into blocks. Each line keeps its place in the text, `at`, so that whoever draws
// it can tell which tokens wrote it. Any prefix of a text parses, as streaming needs.

const FENCE = /^(\s*)(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const FORMULA = /^\s*(\$\$|\\\[)(?!.*(?:\$\$|\\\]))/;
const HEADING = /^ {0,3}(#{1,6})\s+/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,}\s*$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) {1,4}(?=\S)/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
// A bar that is escaped, or lies in a code span, ends no cell.
const CELL = /((?:\\.|`[^`]*`|[^|])*)(?:\||$)/g;
const DEEPEST = 12;

export function parseBlocks(text) {
  let at = 0;
  const lines = text.split("\n").map((line) => {
    at += line.length + 1;
    return { text: line, at: at - line.length - 1 };
  });
  return blocksOf(lines, 0);
}

function blocksOf(lines, depth) {
  const readers = depth < DEEPEST ? [code, formula, heading, rule, quote, list, table] : [];
  const blocks = [];
  for (let index = 0; index < lines.length;) {
    if (isBlank(lines[index])) {
      index++;
      continue;
    }
    let found;
    for (const read of readers) found ??= read(lines, index, depth + 1);
    const [block, next] = found ?? paragraph(lines, index);
    const last = lines[next - 1];
    blocks.push({ ...block, start: lines[index].at, end: last.at + last.text.length });
    index = next;
  }
  return blocks;
}

const isBlank = (line) => line.text.trim() === "";
const indentOf = (line) => line.text.length - line.text.trimStart().length;
const from = (line, column) => ({ text: line.text.slice(column), at: line.at + column });
const outdented = (line, columns) => from(line, Math.min(columns, indentOf(line)));

function endOfRun(lines, index, belongs) {
  while (index < lines.length && belongs(lines[index], index)) index++;
  return index;
}

// Each reader returns the block that starts at `index` and the line after it, or nothing.

function code(lines, index) {
  const fence = FENCE.exec(lines[index].text);
  if (!fence) return null;
  const [, indent, marks, language] = fence;
  const closing = new RegExp(`^\\s*${marks}${marks[0]}*\\s*$`);
  const end = endOfRun(lines, index + 1, (line) => !closing.test(line.text));
  const body = lines.slice(index + 1, end).map((line) => outdented(line, indent.length));
  return [{ kind: "code", language, lines: body }, Math.min(end + 1, lines.length)];
}

/** One that spans lines. Until it is closed it is a paragraph, so a stray mark swallows nothing. */
function formula(lines, index) {
  const opening = FORMULA.exec(lines[index].text);
  if (!opening) return null;
  const mark = opening[1] === "$$" ? "$$" : "\\]";
  const last = endOfRun(lines, index + 1, (line) => !isBlank(line) && !line.text.includes(mark));
  if (!lines[last]?.text.trimEnd().endsWith(mark)) return null;
  const own = lines.slice(index, last + 1);
  const written = own.map((line) => line.text).join("\n");
  return [{ kind: "formula", tex: written.trim().slice(2, -2), lines: own }, last + 1];
}

function heading(lines, index) {
  const match = HEADING.exec(lines[index].text);
  if (!match) return null;
  const line = from(lines[index], match[0].length);
  return [{ kind: "heading", level: match[1].length, line }, index + 1];
}

function rule(lines, index) {
  return RULE.test(lines[index].text) ? [{ kind: "rule" }, index + 1] : null;
}

function quote(lines, index, depth) {
  const end = endOfRun(lines, index, (line) => QUOTE.test(line.text));
  if (end === index) return null;
  const inner = lines.slice(index, end).map((line) => from(line, QUOTE.exec(line.text)[0].length));
  return [{ kind: "quote", blocks: blocksOf(inner, depth) }, end];
}

function list(lines, index, depth) {
  const first = ITEM.exec(lines[index].text);
  if (!first) return null;
  const items = [];
  for (let item = first; item && !item[2] === !first[2];) {
    const [marker, indent] = item;
    const inside = (line) => isBlank(line) || indentOf(line) > indent.length + 1;
    const end = endOfRun(lines, index + 1, inside);
    const rest = lines.slice(index + 1, end).map((line) => outdented(line, marker.length));
    items.push(blocksOf([from(lines[index], marker.length), ...rest], depth));
    index = end;
    item = ITEM.exec(lines[index]?.text ?? "");
  }
  return [{ kind: "list", first: first[2], items }, index];
}

function startsTable(lines, index) {
  return lines[index].text.includes("|") && TABLE_RULE.test(lines[index + 1]?.text ?? "");
}

function table(lines, index) {
  if (!startsTable(lines, index)) return null;
  const end = endOfRun(lines, index + 2, (line) => line.text.includes("|"));
  const rows = [lines[index], ...lines.slice(index + 2, end)].map(cells);
  const columns = rows.reduce((most, row) => Math.max(most, row.length), 0);
  const [head, ...body] = rows.map((row) =>
    Array.from({ length: columns }, (_, column) => row[column] ?? { text: "", at: 0 }),
  );
  return [{ kind: "table", head, rows: body }, end];
}

function cells(line) {
  const row = from(line, /^\s*\|?/.exec(line.text)[0].length);
  const text = row.text.trimEnd();
  return [...text.matchAll(CELL)]
    .filter((cell) => cell.index < text.length)
    .map((cell) => ({
      text: cell[1].trim(),
      at: row.at + cell.index + indentOf({ text: cell[1] }),
    }));
}

function paragraph(lines, index) {
  const opens = (line) =>
    [FENCE, FORMULA, HEADING, RULE, QUOTE, ITEM].some((mark) => mark.test(line.text));
  const goesOn = (line, at) => !isBlank(line) && !opens(line) && !startsTable(lines, at);
  const end = endOfRun(lines, index + 1, goesOn);
  return [{ kind: "paragraph", lines: lines.slice(index, end) }, end];
}
