// markdown-it's tokens to DOM nodes. A model's text only ever becomes text nodes, and no image is fetched.

import { element } from "./dom.js";

const MAX_NESTING = 40;
const SHORT_CELL_CHARACTERS = 24;
// Without the rule for references, a line such as "[1]: https://…" is shown instead of swallowed.
const parser = markdownit({ html: false, maxNesting: MAX_NESTING }).disable("reference");
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);

async function copy(code) {
  try {
    await navigator.clipboard.writeText(code.textContent);
    return true;
  } catch {
    // Browsers offer that API only to localhost and to HTTPS.
    getSelection().selectAllChildren(code);
    return document.execCommand("copy");
  }
}

function codeBlock({ content, info }) {
  const code = element("code", [content.replace(/\n$/, "")]);
  const button = element("button", ["Copy"], { type: "button", ariaLive: "polite" });
  button.addEventListener("click", async () => {
    button.textContent = (await copy(code)) ? "Copied" : "Selected: copy it by hand";
    setTimeout(() => (button.textContent = "Copy"), 3000);
  });
  const bar = element("div", [element("span", [info]), button]);
  return element("div", [bar, element("pre", [code], { tabIndex: 0 })], { className: "code" });
}

function link(href, children = []) {
  return href ? element("a", children, { href, target: "_blank", rel: "noreferrer" }) : element("span", children);
}

function leaf(token) {
  if (token.type === "fence" || token.type === "code_block") return codeBlock(token);
  if (token.type === "code_inline") return element("code", [token.content]);
  if (token.type === "image") return link(token.attrGet("src"), [token.content || token.attrGet("src")]);
  if (token.tag === "br" || token.tag === "hr") return element(token.tag);
  return token.content;
}

// Markdown drops the cells that a row has beyond its header's, as after a "|" in code. They are put back.
function completeRow(row, line) {
  const cells = line.replace(/^[\s>]*\|?/, "").trimEnd().replace(/\|$/, "").split(/(?<!\\)\|/);
  const extra = row.firstChild.tagName === "TD" ? cells.slice(row.children.length) : [];
  for (const text of extra) row.append(element("td", [text.trim()]));
  for (const cell of row.children) cell.className = cell.textContent.length > SHORT_CELL_CHARACTERS ? "long" : "short";
}

function container(token, children, lines) {
  if (token.type === "link_open") return link(token.attrGet("href"), children);
  if (token.type === "heading_open") return element(`h${Math.min(Number(token.tag[1]) + 1, 6)}`, children);
  const node = element(token.hidden ? "span" : token.tag, children);
  if (token.markup === "__" && /^\w+$/.test(node.textContent)) return `__${node.textContent}__`; // such as __init__
  if (token.tag === "table") return element("div", [node], { className: "table", tabIndex: 0 });
  if (token.tag === "tr") completeRow(node, lines[token.map[0]]);
  if (token.tag === "ol") node.start = token.attrGet("start") ?? 1;
  const side = token.attrGet("style")?.match(/left|center|right/);
  if (side) node.style.textAlign = side[0];
  return node;
}

function nodesOf(tokens, lines) {
  const open = [{ children: [] }];
  for (const token of tokens) {
    if (token.nesting > 0) {
      open.push({ token, children: [] });
    } else if (token.nesting < 0) {
      const closed = open.pop();
      open.at(-1).children.push(container(closed.token, closed.children, lines));
    } else {
      for (const node of token.type === "inline" ? nodesOf(token.children, lines) : [leaf(token)]) open.at(-1).children.push(node);
    }
  }
  return open[0].children;
}

// Returns an element for each block. Text that nests too deep is shown as it is, since the parser would drop its end.
export function markdown(text) {
  const tokens = parser.parse(text, {});
  const isTooDeep = (token) => token.level >= MAX_NESTING - 1 || token.children?.some(isTooDeep);
  if (tokens.some(isTooDeep)) return [element("p", [text], { className: "plain" })];
  return nodesOf(tokens, text.split(/\r\n?|\n/));
}
