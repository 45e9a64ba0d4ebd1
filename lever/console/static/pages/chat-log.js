// The chat transcript. Agent text appears only in a bubble under the agent's name. A full-width card with the
// Broker label is rendered only from the broker's records, so an agent cannot forge one.

import { setChildren, h, escapeInvisible } from "../dom.js";
import { renderIcon } from "../icons.js";
import { renderBadge, renderButton, renderError } from "../ui.js";
import { ApprovalCard } from "./approval-card.js";
import { StreamingMarkdown, escapeChatText } from "./chat-markdown.js";
import { renderSecondaryText, formatDuration, renderMonospace, formatOpName, OUTCOME_VARIANTS } from "./common.js";

const AUTOSCROLL_THRESHOLD_PX = 24;
const STOP_REASON_MESSAGES = {
  end_turn: null,
  error: null, // reported by a separate `error` event
  cancelled: "Stopped.",
  refusal: "The agent declined to go on.",
  max_tokens: "The reply reached the model's limit.",
  max_turn_requests: "The turn reached the agent's limit of steps.",
};

const renderBrokerLabel = () => h("div", { class: "broker-label" }, renderIcon("approvals"), "Broker");
const renderBrokerCard = (variant, ...children) =>
  h("div", { class: `from-broker ${variant}` }, renderBrokerLabel(), children);

export class ChatLog {
  #list = h("div", { class: "chat-list" });
  node = h("div", { class: "chat-log", role: "log", "aria-label": "Conversation", tabindex: 0 }, this.#list);
  /** Scrolls to a pending approval, which later text may have moved out of the viewport. */
  pendingApprovalButton = renderButton(
    "A call waits for you",
    () => this.#getPendingCards()[0]?.node.scrollIntoView({ block: "nearest" }),
    { variant: "reminder" },
  );
  #calls = new Map();
  #approvals = new Map();
  #dirtyMessages = new Set();
  #currentMessage = null; // the reply or thought to which the next chunk of the same kind is appended
  #isAutoScrolling = true;
  #lastScrollTop = 0;
  #agent;
  #createSpeakButton;
  #emptyState;

  /** `createSpeakButton(getText)` creates a reply's button. `emptyState` is shown until the first event. */
  constructor(agent, createSpeakButton, emptyState, signal) {
    [this.#agent, this.#createSpeakButton, this.#emptyState] = [agent, createSpeakButton, emptyState];
    this.clear();
    this.node.addEventListener("scroll", () => this.#handleScroll());
    const resizeObserver = new ResizeObserver(() => this.#updateLayout());
    for (const element of [this.#list, this.node, document.body]) resizeObserver.observe(element);
    signal.addEventListener("abort", () => resizeObserver.disconnect());
  }

  clear() {
    this.#list.replaceChildren(this.#emptyState);
    this.#calls.clear();
    this.#approvals.clear();
    this.#currentMessage = null;
    this.scrollToEnd();
  }

  scrollToEnd() {
    this.#isAutoScrolling = true;
    this.#updateLayout();
  }

  restartClickDelay() {
    for (const card of this.#getPendingCards()) card.restartClickDelay();
  }

  add(events) {
    this.#handleScroll();
    for (const event of events) this.#handleEvent(event);
    for (const message of this.#dirtyMessages) message.render();
    this.#dirtyMessages.clear();
    this.#updateLayout();
  }

  #handleScroll() {
    const { scrollTop, scrollHeight, clientHeight } = this.node;
    if (scrollHeight - scrollTop - clientHeight <= AUTOSCROLL_THRESHOLD_PX) this.#isAutoScrolling = true;
    else if (scrollTop < this.#lastScrollTop) this.#isAutoScrolling = false;
    this.#lastScrollTop = scrollTop;
    this.#checkPositions();
  }

  #updateLayout() {
    this.pendingApprovalButton.hidden = !this.#getPendingCards().length;
    if (this.#isAutoScrolling) this.node.scrollTop = this.node.scrollHeight;
    this.#lastScrollTop = this.node.scrollTop;
    this.#checkPositions();
  }

  #checkPositions() {
    for (const card of this.#getPendingCards()) card.checkPosition();
  }

  #getPendingCards() {
    return [...this.#approvals.values()].filter((card) => !card.ended);
  }

  #append(node) {
    this.#emptyState.remove();
    this.#currentMessage = null;
    return this.#list.appendChild(node);
  }

  #handleEvent(event) {
    switch (event.kind) {
      case "user":
        return this.#append(
          h("div", { class: "from-owner", role: "group", "aria-label": "You" }, escapeChatText(event.text)),
        );
      case "text":
      case "thought":
        return this.#appendAgentText(event);
      case "call":
        return this.#renderAuditRecord(event.record);
      case "approval": {
        const card = new ApprovalCard(event.pending);
        this.#approvals.set(event.pending.id, card);
        return this.#append(renderBrokerCard("warn", card.node));
      }
      case "approval_done": {
        const outcome = escapeInvisible(event.outcome);
        return this.#approvals
          .get(event.approval)
          ?.markEnded(outcome.charAt(0).toUpperCase() + outcome.slice(1), OUTCOME_VARIANTS[outcome] ?? "plain");
      }
      case "end":
        this.#currentMessage = null;
        return (
          STOP_REASON_MESSAGES[event.reason] !== null &&
          this.#append(renderSecondaryText(STOP_REASON_MESSAGES[event.reason] ?? "The turn has ended."))
        );
      case "error":
        return this.#append(renderError({ message: event.cause, fix: event.fix }));
    }
  }

  #appendAgentText({ kind, text }) {
    if (this.#currentMessage?.kind !== kind) {
      if (!text.trim()) return;
      const body = new StreamingMarkdown();
      const name = escapeInvisible(this.#agent);
      this.#append(
        kind === "thought"
          ? h("details", { class: "from-agent thought" }, h("summary", `${name} thinks`), body.node)
          : h(
              "div",
              { class: "from-agent", role: "group", "aria-label": `${name} says` },
              h(
                "header",
                renderIcon("agents"),
                name,
                this.#createSpeakButton(() => body.text),
              ),
              body.node,
            ),
      );
      this.#currentMessage = { kind, body };
    }
    this.#currentMessage.body.appendChunk(text);
    this.#dirtyMessages.add(this.#currentMessage.body);
  }

  #renderAuditRecord(record) {
    const { id, action, outcome, reason, detail, rule, ms } = record;
    if (!this.#calls.has(id))
      this.#calls.set(id, this.#append(h("div", { role: "group", "aria-label": "Broker's record" })));
    const variant = OUTCOME_VARIANTS[outcome] ?? "plain";
    const explanation = [reason, detail].filter(Boolean).join(": ");
    const line = h(
      "div",
      { class: "record" },
      h("span", `${action} `, renderMonospace(formatOpName(record))),
      renderBadge(outcome, variant),
      renderSecondaryText(escapeInvisible([rule, ms && formatDuration(ms)].filter(Boolean).join(" · "))),
    );
    setChildren(
      this.#calls.get(id),
      renderBrokerCard(variant, line, explanation && renderSecondaryText(escapeInvisible(explanation))),
    );
  }
}
