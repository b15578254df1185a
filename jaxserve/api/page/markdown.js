// Markdown to DOM nodes. A model's text only ever becomes text nodes, and no image is fetched.

const FENCE = /^\s*(`{3,}|~{3,})[^`]*$/;
const HEADING = /^(#{1,6})\s+(.*)/;
const RULE = /^\s*(-{3,}|\*{3,}|_{3,})\s*$/;
const QUOTE = /^\s*> ?/;
const ITEM = /^(\s*)([-*+]|\d{1,9}[.)])\s+/;
const DIVIDER = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
const INLINE = new RegExp(
  [
    /(?<ticks>`{1,3})(?<code>[^`].{0,2000}?)\k<ticks>/,
    /(?<pair>\*\*|(?<!\w)__(?!\w+__))(?<strong>\S.{0,2000}?)\k<pair>(?!\*)/, // __init__ stays as it is
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_](?:.{0,2000}?\S)??)\k<mark>(?![\w*])/,
    /~~(?<del>.{1,2000}?)~~/,
    /!?\[(?<label>[^\]\[]{1,500})\]\((?<href>(?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})\)/,
    /\\(?<escaped>[\\`*_~|#\[\]])/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);
const MAX_DEPTH = 12;

export function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

function inline(text, depth = 0) {
  const nodes = [];
  let end = 0;
  for (const match of depth < MAX_DEPTH ? text.matchAll(INLINE) : []) {
    const { code, label, href, escaped } = match.groups;
    const tag = ["strong", "em", "del"].find((name) => match.groups[name]);
    nodes.push(text.slice(end, match.index));
    if (code) nodes.push(element("code", [code]));
    else if (tag) nodes.push(element(tag, inline(match.groups[tag], depth + 1)));
    else if (href) nodes.push(element("a", [label], { href, target: "_blank", rel: "noreferrer" }));
    else nodes.push(escaped);
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

function row(tag, line) {
  const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  return element("tr", cells.map((cell) => element(tag, inline(cell.trim()))));
}

const indentOf = (line) => line.length - line.trimStart().length;
const startsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((kind) => kind.test(line));

function list(lines, depth) {
  const [, margin, mark] = lines[0].match(ITEM);
  const items = [];
  let indent = 0;
  for (const line of lines) {
    const item = line.match(ITEM);
    if (item && item[1].length <= margin.length) {
      indent = item[0].length;
      items.push([line.slice(indent)]);
    } else {
      items.at(-1).push(line.slice(Math.min(indent, indentOf(line))));
    }
  }
  const children = items.map((own) => element("li", blocks(own, depth + 1)));
  return /\d/.test(mark) ? element("ol", children, { start: parseInt(mark) }) : element("ul", children);
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [lines.join("\n")];
  const nodes = [];
  let at = 0;
  const takeWhile = (goesOn) => {
    const start = at++;
    while (at < lines.length && goesOn(lines[at])) at++;
    return lines.slice(start, at);
  };
  const startsTable = () => lines[at].includes("|") && DIVIDER.test(lines[at + 1] ?? "");
  while (at < lines.length) {
    const line = lines[at];
    if (!line.trim()) {
      at++;
    } else if (FENCE.test(line)) {
      const fence = line.match(FENCE)[1];
      const code = takeWhile((next) => !(next.trim().startsWith(fence) && /^[`~]+$/.test(next.trim())));
      nodes.push(element("pre", [element("code", [code.slice(1).join("\n")])], { tabIndex: 0 }));
      at++;
    } else if (HEADING.test(line)) {
      const [, marks, text] = lines[at++].match(HEADING);
      nodes.push(element(`h${Math.min(marks.length + 1, 6)}`, inline(text)));
    } else if (RULE.test(line)) {
      nodes.push(element("hr"));
      at++;
    } else if (QUOTE.test(line)) {
      const quoted = takeWhile((next) => QUOTE.test(next)).map((each) => each.replace(QUOTE, ""));
      nodes.push(element("blockquote", blocks(quoted, depth + 1)));
    } else if (ITEM.test(line)) {
      const isNumbered = (each) => /\d/.test(each.match(ITEM)[2]);
      const isSibling = (next) => ITEM.test(next) && isNumbered(next) === isNumbered(line);
      nodes.push(list(takeWhile((next) => !next.trim() || indentOf(next) > indentOf(line) || isSibling(next)), depth));
    } else if (startsTable()) {
      const [head, , ...body] = takeWhile((next) => next.includes("|"));
      nodes.push(element("table", [row("th", head), ...body.map((each) => row("td", each))]));
    } else {
      nodes.push(element("p", inline(takeWhile((next) => next.trim() && !startsBlock(next) && !startsTable()).join("\n"))));
    }
  }
  return nodes;
}

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);
