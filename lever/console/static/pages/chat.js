// The Chat page: a conversation with an agent that runs in its jail.

import { callApi, ApiError, session } from "../api.js";
import { setChildren, h, escapeInvisible, renderIfChanged } from "../dom.js";
import { waitBeforeRetry, waitUntilVisible } from "../change-feed.js";
import { renderButton, renderCard, confirmAction, renderEmptyState, renderError, renderPageHeader } from "../ui.js";
import { MessageInput } from "./chat-input.js";
import { ChatLog } from "./chat-log.js";
import { createDictationButton } from "./chat-microphone.js";
import { createSpeechPlayer } from "./chat-speaker.js";
import { renderSelect, startCountdowns } from "./common.js";

const STATE_LABELS = { idle: "", starting: "Starting the jail…", working: "Working…" };
const MISSING_CAPABILITY_MESSAGES = { dictation: "Dictation is not set up.", speech: "Reading aloud is not set up." };

export default function (root, pageContext) {
  root.classList.add("chat");
  if (!session.isOwner) {
    return setChildren(
      root,
      renderPageHeader("Chat"),
      renderCard(null, renderEmptyState("Only an owner can chat", "Run `lever console` without --viewer.")),
    );
  }
  let conversationController;
  pageContext.signal.addEventListener("abort", () => conversationController?.abort());
  startCountdowns(root, pageContext.signal);
  pageContext.watchData(["agents", "tools"], async () => {
    const { agents } = await callApi("chat_agents");
    if (pageContext.signal.aborted) return;
    const agent =
      agents.find(({ name }) => name === pageContext.args[0]) ?? agents.find(({ ready }) => ready) ?? agents[0];
    renderIfChanged(root, agents, () => {
      conversationController?.abort();
      conversationController = new AbortController();
      if (agent?.ready)
        return renderConversation(agent.name, renderAgentSelect(agents, agent), conversationController.signal);
      const hint = agent?.why ?? "Add an agent with a `command` to lever.yaml, then run `lever reload`.";
      const title = agent ? `${escapeInvisible(agent.name)} cannot chat yet` : "There is no agent";
      return [
        renderPageHeader("Chat", null, agent && renderAgentSelect(agents, agent)),
        renderCard(null, renderEmptyState(title, hint)),
      ];
    });
  });
}

function renderAgentSelect(agents, agent) {
  const onchange = ({ target }) => (location.hash = `#/chat/${encodeURIComponent(target.value)}`);
  return renderSelect(
    agents.map(({ name }) => [name, escapeInvisible(name)]),
    { "aria-label": "Agent", value: agent.name, onchange },
  );
}

function renderConversation(agent, agentSelect, signal) {
  const [errorContainer, progress, dictationStatus] = [
    h("div", { class: "stack" }),
    h("span", { role: "status" }),
    h("span", { class: "dictation-status" }),
  ];
  const page = {
    signal,
    showError: (error) => setChildren(errorContainer, renderError(error)),
    setStatus: (text) => renderIfChanged(dictationStatus, text, () => text),
    async requireCapability(capability) {
      setChildren(errorContainer);
      const voice = await callApi("voice");
      if (!voice[capability]) throw new ApiError(MISSING_CAPABILITY_MESSAGES[capability], voice.why[capability]);
    },
  };
  const speech = createSpeechPlayer(page);
  const emptyState = renderEmptyState(
    `Talk to ${escapeInvisible(agent)}`,
    "It starts in its jail with your first message. Type `@` to point it to one of its tools.",
  );
  const log = new ChatLog(agent, speech.createButton, emptyState, signal);
  const messageInput = new MessageInput(`Message ${escapeInvisible(agent)}`, () => sendButton.click());
  const sendButton = renderButton("Send", () => sendMessage().catch(page.showError), { variant: "primary" });
  // Stop replaces Send at the same position, so it ignores the second click of a double click.
  const stopButton = renderButton("Stop", ({ detail }) => detail > 1 || callApi("chat_stop", { agent }), {
    variant: "bad",
    hidden: true,
  });

  async function sendMessage() {
    const { text, mentions } = messageInput;
    if (!text.trim() || sendButton.hidden) return;
    setChildren(errorContainer);
    await callApi("chat_send", { agent, text, mentions });
    if (messageInput.text.startsWith(text)) messageInput.text = messageInput.text.slice(text.length);
    messageInput.focus();
    log.scrollToEnd();
  }
  async function resetConversation() {
    const isConfirmed = await confirmAction(
      "Start a new conversation?",
      "This ends the agent's jail and forgets what was said. The audit trail stays.",
      "Start anew",
    );
    log.restartClickDelay();
    if (!isConfirmed) return;
    await callApi("chat_reset", { agent });
    speech.stop();
    messageInput.focus();
  }
  function showState(state) {
    if (document.activeElement === (state === "idle" ? stopButton : sendButton)) messageInput.focus();
    sendButton.hidden = !(stopButton.hidden = state === "idle");
    log.node.ariaBusy = state === "idle" ? null : "true";
    renderIfChanged(progress, state, () => STATE_LABELS[state]);
  }
  const loadMentions = () =>
    callApi("chat_mentions", { agent }).then(({ tools }) => messageInput.setTools(tools), page.showError);
  messageInput.node.addEventListener("focusin", loadMentions);
  messageInput.node.addEventListener("click", () => log.restartClickDelay()); // the suggestion list may have covered a card's buttons
  preserveDraft(messageInput, agent, signal);
  pollEvents(agent, log, showState, signal);
  return [
    renderPageHeader("Chat", null, agentSelect, renderButton("New conversation", resetConversation)),
    log.node,
    errorContainer,
    h(
      "div",
      { class: "composer" },
      messageInput.node,
      createDictationButton(page, (text) => messageInput.insertText(text)),
      sendButton,
      stopButton,
    ),
    h(
      "div",
      { class: "secondary chat-status" },
      progress,
      log.pendingApprovalButton,
      dictationStatus,
      h("span", { class: "shortcut-hint" }, "Enter sends. Shift-Enter breaks the line."),
    ),
  ];
}

const drafts = new Map();

function preserveDraft(messageInput, agent, signal) {
  signal.addEventListener("abort", () => drafts.set(agent, messageInput.text));
  queueMicrotask(() => {
    messageInput.text = drafts.get(agent) ?? "";
    messageInput.focus();
  });
}

async function pollEvents(agent, log, showState, signal) {
  let [after, lastConversationId, wait] = [0, undefined, false];
  while (!signal.aborted) {
    try {
      await waitUntilVisible();
      const {
        conversation: conversationId,
        state,
        events,
      } = await callApi("chat_events", { agent, after, wait }, { signal });
      const wasReset = after > 0 && conversationId !== lastConversationId;
      [lastConversationId, wait] = [conversationId, !wasReset];
      if (wasReset) log.clear();
      else log.add(events);
      after = wasReset ? 0 : (events.at(-1)?.id ?? after);
      showState(state);
    } catch (error) {
      if (!(error instanceof ApiError || signal.aborted)) throw error;
      await waitBeforeRetry(); // the banner reports connection errors
    }
  }
}
