// Renders a Markdown subset: paragraphs, lists and code. Links and images stay text, and headings become bold.

import { h, escapeInvisible } from "../dom.js";

const FENCE = /^\s*(`{3,}(?=[^`]*$)|~{3,})/;
const LIST_ITEM = /^\s*(?:[-*+]|(\d{1,9})[.)])\s+/;
const HEADING = /^#{1,6}\s+/;
const INLINE_MARKUP = /(`[^`\n]+`|\*\*[^*\n]+\*\*)/;
// Joiners and the emoji variation selector are not escaped: emoji and some scripts need them.
const JOINER = /([\u200c\u200d\ufe0f])/;

export const escapeChatText = (text) =>
  text
    .split(JOINER)
    .map((part, index) => (index % 2 ? part : escapeInvisible(part)))
    .join("");

function renderInline(text) {
  const renderMarkup = (part) =>
    part[0] === "`" ? h("code", escapeInvisible(part.slice(1, -1))) : h("strong", escapeChatText(part.slice(2, -2)));
  return text.split(INLINE_MARKUP).map((part, index) => (index % 2 ? renderMarkup(part) : escapeChatText(part)));
}

/** Parse the block that starts at `lines[start]`. Return its element and the index of the next line. */
function parseBlock(lines, start) {
  const firstLine = lines[start];
  let end = start + 1;
  const consumeWhile = (predicate) => {
    while (end < lines.length && predicate(lines[end])) end++;
    return lines.slice(start, end);
  };
  const fence = FENCE.exec(firstLine)?.[1];
  if (fence) {
    const codeLines = consumeWhile((line) => !line.trim().startsWith(fence)).slice(1);
    return [h("pre", { tabindex: 0 }, escapeInvisible(codeLines.join("\n"))), end + 1];
  }
  if (HEADING.test(firstLine)) return [h("p", h("strong", renderInline(firstLine.replace(HEADING, "")))), end];
  const isContinuation = (line) => line.trim() && !FENCE.test(line) && !HEADING.test(line);
  const item = LIST_ITEM.exec(firstLine);
  if (!item)
    return [
      h("p", renderInline(consumeWhile((line) => isContinuation(line) && !LIST_ITEM.test(line)).join("\n"))),
      end,
    ];
  const isSameListType = (line) => !LIST_ITEM.test(line) || !LIST_ITEM.exec(line)[1] === !item[1];
  const items = [];
  for (const line of consumeWhile((entry) => isContinuation(entry) && isSameListType(entry))) {
    if (LIST_ITEM.test(line)) items.push([line.replace(LIST_ITEM, "")]);
    else items.at(-1).push(line.trim());
  }
  return [
    h(
      item[1] ? "ol" : "ul",
      { start: item[1] },
      items.map((entry) => h("li", renderInline(entry.join("\n")))),
    ),
    end,
  ];
}

/** Renders streamed text. Only the last two blocks can still change, so only those are re-rendered. */
export class StreamingMarkdown {
  node = h("div", { class: "markdown" });
  text = "";
  #pendingText = "";
  #openBlocks = [];

  appendChunk(chunk) {
    this.text += chunk;
    this.#pendingText += chunk;
  }

  render() {
    const lines = this.#pendingText.split(/\r?\n/);
    const blocks = [];
    for (let start = 0; start < lines.length;) {
      const [node, end] = lines[start].trim() ? parseBlock(lines, start) : [null, start + 1];
      if (node) blocks.push({ node, start });
      start = end;
    }
    for (const { node } of this.#openBlocks) node.remove();
    for (const { node } of blocks) this.node.append(node);
    this.#openBlocks = blocks.slice(-2);
    this.#pendingText = lines.slice(this.#openBlocks[0]?.start ?? 0).join("\n");
  }
}
