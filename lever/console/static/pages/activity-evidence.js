// Lists a conversation's recorded calls. Arguments and responses are JSON text, displayed and exported unparsed.

import { callApi } from "../api.js";
import { h, escapeInvisible } from "../dom.js";
import {
  renderRelativeTime,
  renderBadge,
  renderButton,
  formatCount,
  openDialog,
  renderEmptyState,
  renderTable,
} from "../ui.js";
import {
  renderSecondaryText,
  createFullWidthContainer,
  setRowKey,
  renderMonospace,
  formatOpName,
  createRenderer,
  renderScrollableText,
} from "./common.js";

const PAGE_ROWS = 10;
const MAX_DISPLAYED_CHARS = 20_000;

const formatConversationName = (conversation) => (conversation ? escapeInvisible(conversation) : "(unnamed)");

export function createEvidenceList() {
  let offset = 0;
  const container = createFullWidthContainer();
  const updateTable = createRenderer(container, renderConversationTable);
  const renderPageButton = (label, offsetDelta) => renderButton(label, () => load(Math.max(0, offset + offsetDelta)));
  const [previousButton, nextButton] = [
    renderPageButton("More recent", -PAGE_ROWS),
    renderPageButton("Less recent", PAGE_ROWS),
  ];
  const pager = h("div", { class: "button-row", hidden: "" }, previousButton, nextButton);

  async function load(requestedOffset = offset) {
    const { conversations } = await callApi("conversations", { offset: requestedOffset, limit: PAGE_ROWS + 1 });
    if (requestedOffset && !conversations.length) return requestedOffset === offset ? load(0) : undefined;
    offset = requestedOffset;
    previousButton.setAttribute("aria-disabled", String(!offset));
    nextButton.setAttribute("aria-disabled", String(conversations.length <= PAGE_ROWS));
    pager.hidden = !offset && conversations.length <= PAGE_ROWS;
    updateTable(conversations.slice(0, PAGE_ROWS));
  }
  return { node: [container, pager], load };
}

function renderConversationTable(conversations) {
  if (!conversations.length)
    return renderEmptyState(
      "No evidence is kept",
      "Put `record: true` on a grant to keep its calls' arguments and results.",
    );
  const rows = conversations.map(({ conversation, agent, calls, last }) => {
    const name = `Open the evidence of ${formatConversationName(conversation)} by ${agent}`;
    const openButton = renderButton("Open", () => showEvidence({ conversation, agent }), { "aria-label": name });
    return setRowKey(name, [
      renderMonospace(formatConversationName(conversation)),
      escapeInvisible(agent),
      calls.toLocaleString("en"),
      renderRelativeTime(last),
      openButton,
    ]);
  });
  return renderTable(["Conversation", "Agent", "Calls", "Last call", ""], rows);
}

async function showEvidence(conversationKey) {
  let after = 0;
  const list = h("div", { class: "stack evidence" });
  const moreButton = renderButton("Show more", loadNextPage);
  async function loadNextPage() {
    const page = await callApi("evidence", { ...conversationKey, after });
    list.append(...page.records.map(renderRecord));
    after = page.records.at(-1)?.id ?? after;
    moreButton.hidden = !page.records.length || list.childElementCount >= page.calls;
    return page;
  }
  const { calls, cut: isTruncated } = await loadNextPage();
  const summary = `${formatCount(calls, "call")} by ${conversationKey.agent}.${isTruncated ? " The oldest records were removed." : ""}`;
  const header = h(
    "div",
    { class: "button-row" },
    h("span", { class: "secondary" }, summary),
    renderButton("Export", () => exportEvidence(conversationKey)),
  );
  openDialog(`Evidence of ${formatConversationName(conversationKey.conversation)}`, header, list, moreButton);
}

function renderRecord(record) {
  const renderSection = (label, text) => {
    const truncationNotice =
      text.length > MAX_DISPLAYED_CHARS
        ? `, the first ${formatCount(MAX_DISPLAYED_CHARS, "character")}. The export has all.`
        : "";
    return [
      renderSecondaryText(label + truncationNotice),
      renderScrollableText(label, escapeInvisible(text.slice(0, MAX_DISPLAYED_CHARS))),
    ];
  };
  return h(
    "section",
    { class: "stack tight" },
    h(
      "h3",
      renderMonospace(formatOpName(record)),
      " ",
      renderBadge(record.outcome, record.outcome === "ok" ? "ok" : "warn"),
    ),
    renderSecondaryText(
      new Date(record.time).toLocaleString(),
      record.turn ? `, turn ${escapeInvisible(record.turn)}` : null,
    ),
    renderSection("Arguments", record.arguments),
    record.answer === null
      ? renderSecondaryText("The agent got no answer.")
      : renderSection(`Answer (${record.kind})`, record.answer),
  );
}

/** Download the records as JSON Lines, in the format of `lever evidence --json`. */
async function exportEvidence(conversationKey) {
  const parts = [];
  for (let after = 0; ;) {
    const { records } = await callApi("evidence", { ...conversationKey, after });
    if (!records.length) break;
    parts.push(new Blob(records.map((record) => `${JSON.stringify(record)}\n`)));
    after = records.at(-1).id;
  }
  const href = URL.createObjectURL(new Blob(parts, { type: "application/jsonl" }));
  const name = `evidence-${conversationKey.agent}-${conversationKey.conversation}`
    .replace(/[^\w-]+/g, "_")
    .slice(0, 100);
  h("a", { href, download: `${name}.jsonl` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
