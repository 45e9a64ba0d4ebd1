// The Approvals page. An ended card keeps its position and new cards are appended, so that no button moves
// under the pointer.

import { callApi } from "../api.js";
import { h } from "../dom.js";
import { renderButton, formatCount, renderEmptyState, renderPageHeader } from "../ui.js";
import { ApprovalCard } from "./approval-card.js";
import { startCountdowns } from "./common.js";

const MAX_ENDED_CARDS = 20;

export default function (root, pageContext) {
  const cards = new Map();
  const list = h("div", { class: "stack" });
  const status = h("span", { role: "status" });
  const emptyState = h(
    "div",
    { class: "card", hidden: true },
    renderEmptyState("No call is waiting", "A call waits here when its grant has `ask: true`."),
  );
  const clearButton = renderButton("Clear ended", () => removeEndedCards(0));
  root.append(renderPageHeader("Approvals", status, clearButton), list, emptyState);

  function removeEndedCards(retainCount) {
    const ended = [...cards].filter(([, card]) => card.ended);
    for (const [id, card] of ended.slice(0, Math.max(0, ended.length - retainCount))) {
      card.node.remove();
      cards.delete(id);
      cards.forEach((other) => other.restartClickDelay()); // a shorter page may scroll
    }
    clearButton.ariaDisabled = String(![...cards.values()].some((card) => card.ended));
    emptyState.hidden = cards.size > 0;
    checkPositions();
  }
  const checkPositions = () => cards.forEach((card) => card.checkPosition());
  const resizeObserver = new ResizeObserver(checkPositions);
  for (let ancestor = root; ancestor; ancestor = ancestor.parentElement) resizeObserver.observe(ancestor); // a notice above the page moves it too
  pageContext.signal.addEventListener("abort", () => resizeObserver.disconnect());
  startCountdowns(root, pageContext.signal);

  pageContext.watchData(["approvals"], async () => {
    const { pending } = await callApi("pending");
    const pendingIds = new Set(pending.map((call) => call.id));
    for (const [id, call] of cards)
      if (!pendingIds.has(id) && !call.ended) call.markEnded("No longer waiting", "plain");
    for (const call of pending.filter(({ id }) => !cards.has(id))) {
      cards.set(call.id, new ApprovalCard(call));
      list.append(cards.get(call.id).node);
    }
    status.textContent = `${formatCount(pending.length, "call")} waiting. With no answer in time, a call is denied.`;
    removeEndedCards(MAX_ENDED_CARDS);
  });
}
