// The Routing page: an agent's routing settings, and a preview of the items that a message would expose.

import { callApi, session } from "../api.js";
import { h, escapeInvisible } from "../dom.js";
import {
  renderBadge,
  renderButton,
  renderCard,
  formatCount,
  renderEmptyState,
  renderError,
  renderField,
  renderPageHeader,
  renderTable,
  showToast,
} from "../ui.js";
import {
  renderSecondaryText,
  createFullWidthContainer,
  formatDuration,
  renderMonospace,
  formatOpName,
  createRenderer,
  renderSelect,
} from "./common.js";

const defineSelectSetting = (...options) => ({
  options,
  createControl: () => renderSelect(options),
  read: (text) => text,
});
const BOOLEAN_SETTING = { ...defineSelectSetting(["true", "On"], ["false", "Off"]), read: (text) => text === "true" };
const defineNumberSetting = (min) => ({
  createControl: () => h("input", { type: "number", min, required: "" }),
  read: Number,
});
const NAME_LIST_SETTING = {
  createControl: () => h("textarea", { rows: "2", spellcheck: "false", autocapitalize: "off" }),
  read: (text) =>
    text
      .split("\n")
      .map((line) => line.trim())
      .filter(Boolean),
};
const SETTINGS = {
  enabled: { ...BOOLEAN_SETTING, label: "Routing", hint: "Off offers everything that is granted." },
  sensitivity: {
    ...defineSelectSetting(["lean", "Lean"], ["balanced", "Balanced"], ["generous", "Generous"]),
    label: "Sensitivity",
    hint: "Lean offers only close matches.",
  },
  new_per_turn: { ...defineNumberSetting("1"), label: "New per turn", hint: "The most that one turn adds." },
  keep_turns: { ...defineNumberSetting("0"), label: "Keep turns", hint: "How long an item stays on offer." },
  discover: { ...BOOLEAN_SETTING, label: "Discovery", hint: "The model can search what is held back." },
  fallback: {
    ...defineSelectSetting(["all", "Everything"], ["always", "Always offered only"]),
    label: "Fallback",
    hint: "Offered if the router fails.",
  },
  always: { ...NAME_LIST_SETTING, label: "Always offered", hint: "One on each line: TOOL, TOOL.OP or skills.NAME." },
};
const OWNER_ONLY_MESSAGE = "Only an owner can try a message, since that may load a model on the host.";
const METHOD_LABELS = { fts5: "keywords (fts5)", hybrid: "keywords and meaning (hybrid)" };

const formatValue = (value) => (Array.isArray(value) ? value.join("\n") : String(value));

export default function (root, pageContext) {
  const forms = new Map(); // one form per agent, so that unsaved edits survive switching agents
  const [settings, preview] = [h("div"), createPreviewForm(() => agentSelect.value)];
  const agentSelect = renderSelect([], { onchange: showSelectedAgent });
  const updateAgentOptions = createRenderer(agentSelect, (agents) =>
    agents.map((name) => h("option", { value: name }, name)),
  );
  root.append(
    renderPageHeader(
      "Routing",
      "Each turn offers the model only the ops and skills that fit the message.",
      renderField("Agent", agentSelect),
    ),
    h(
      "div",
      { class: "routing" },
      renderCard("Settings", settings),
      renderCard("Try a message", session.isOwner ? preview.node : OWNER_ONLY_MESSAGE),
    ),
  );

  function showSelectedAgent() {
    settings.replaceChildren(forms.get(agentSelect.value).node);
    preview.clear();
  }
  pageContext.watchData(["agents", "tools"], async () => {
    const { agents, most: maxValues } = await callApi("routing");
    for (const agent of agents) {
      if (!forms.has(agent.name)) forms.set(agent.name, createSettingsForm(agent.name, maxValues, preview.clear));
      forms.get(agent.name).update(agent);
    }
    const [agentNames, selectedName] = [agents.map(({ name }) => name), agentSelect.value || pageContext.args[0]];
    updateAgentOptions(agentNames);
    agentSelect.value = agentNames.includes(selectedName) ? selectedName : agentNames[0];
    if (settings.firstChild !== forms.get(agentSelect.value).node) showSelectedAgent();
  });
}

function createSettingsForm(agent, maxValues, onSaved) {
  const [readOnlySettings, errorContainer] = [h("div", { class: "stack tight" }), h("div", { class: "stack" })];
  const updateReadOnlySettings = createRenderer(readOnlySettings, renderReadOnlySettings);
  if (!session.isOwner) {
    const node = createFullWidthContainer();
    const updateTable = createRenderer(node, renderSettingsTable);
    const update = (agentRouting) => {
      updateTable(agentRouting.settings);
      updateReadOnlySettings(agentRouting);
    };
    return { node: h("div", { class: "stack" }, node, readOnlySettings), update };
  }
  const controls = Object.fromEntries(
    Object.entries(SETTINGS).map(([key, { createControl }]) => [key, createControl()]),
  );
  for (const [key, max] of Object.entries(maxValues)) controls[key].max = max;
  const savedValues = {};
  const isEdited = (key) => key in savedValues && controls[key].value !== savedValues[key];
  function setControlValues(values, shouldPreserve) {
    for (const [key, control] of Object.entries(controls)) {
      if (!shouldPreserve(key) && control.value !== formatValue(values[key])) control.value = formatValue(values[key]);
      savedValues[key] = formatValue(values[key]);
    }
  }
  async function saveSettings(keys, getValue, successMessage) {
    try {
      const response = await callApi("set_routing", {
        agent,
        settings: Object.fromEntries(keys.map((key) => [key, getValue(key)])),
      });
      setControlValues(response.settings, () => false);
      errorContainer.replaceChildren();
      onSaved();
      showToast(successMessage, "ok");
    } catch (error) {
      errorContainer.replaceChildren(renderError(error));
    }
  }
  const [keys, readControl] = [Object.keys(SETTINGS), (key) => SETTINGS[key].read(controls[key].value)];
  const saveButton = renderButton(
    "Save",
    () => node.reportValidity() && saveSettings(keys.filter(isEdited), readControl, `Saved the routing of ${agent}.`),
    { variant: "primary" },
  );
  const resetButton = renderButton("Reset to the config", () =>
    saveSettings(keys, () => null, `${agent} has the config's routing again.`),
  );
  const node = h(
    "form",
    { class: "stack", onsubmit: (event) => event.preventDefault() },
    h(
      "div",
      { class: "routing-fields" },
      keys.map((key) => renderField(SETTINGS[key].label, controls[key], SETTINGS[key].hint)),
    ),
    readOnlySettings,
    errorContainer,
    h("div", { class: "button-row" }, resetButton, saveButton),
  );
  const update = (agentRouting) => {
    setControlValues(agentRouting.settings, isEdited);
    updateReadOnlySettings(agentRouting);
  };
  return { node, update };
}

function renderSettingsTable(values) {
  const rows = Object.entries(SETTINGS).map(([key, { label, options }]) => {
    const value =
      options?.find(([option]) => option === formatValue(values[key]))[1] ?? [values[key]].flat().join(", ");
    return [label, escapeInvisible(value) || "nothing"];
  });
  return renderTable(["Setting", "Value"], rows);
}

function renderReadOnlySettings({ pinned, skills }) {
  const renderLine = (label, texts) =>
    renderSecondaryText(`${label}, from the config: `, texts.length ? renderMonospace(texts.join(", ")) : "none");
  return [
    renderLine(
      "Pinned resources",
      pinned.map(({ tool, uri }) => `${tool} ${uri}`),
    ),
    renderLine(
      "Skills",
      skills.map((skill) => (skill.static ? `${skill.name} (static)` : skill.name)),
    ),
  ];
}

function createPreviewForm(getAgentName) {
  let latestRequestId = 0;
  const result = createFullWidthContainer();
  const summary = h("div", { role: "status" });
  const onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    submitButton.click();
  };
  const message = h("textarea", { rows: "2", required: "", placeholder: "Which orders shipped last week?", onkeydown });
  const submitButton = renderButton(
    "Try",
    async () => {
      if (!message.reportValidity()) return;
      const requestId = ++latestRequestId;
      const response = await callApi("route", { agent: getAgentName(), messages: [message.value] });
      if (requestId !== latestRequestId) return;
      const [{ ranked, ms }] = response.results;
      const exposedCount = ranked.filter((item) => item.offered).length;
      const method = METHOD_LABELS[response.method] ?? response.method;
      summary.textContent = `${exposedCount} of ${formatCount(response.items, "item")} offered. Ranked by ${method} in ${formatDuration(ms)}.`;
      const disabledWarnings = response.routing
        ? []
        : [
            `Routing is off for ${response.agent}, so it gets everything. This is what the default settings would offer.`,
          ];
      result.replaceChildren(
        ...[...disabledWarnings, ...response.notes].map((note) => renderSecondaryText(escapeInvisible(note))),
        renderRanking(ranked),
      );
    },
    { variant: "primary" },
  );
  const messageField = renderField(
    "Message",
    message,
    "Tried as the first turn of a conversation, with the saved settings. Nothing is called.",
  );
  return {
    node: h("div", { class: "stack" }, messageField, h("div", { class: "button-row" }, submitButton), summary, result),
    clear() {
      latestRequestId++;
      summary.replaceChildren();
      result.replaceChildren();
    },
  };
}

function renderRanking(items) {
  if (!items.length)
    return renderEmptyState("Nothing to offer", "Grant this agent an op, and check that its tool is connected.");
  const max = String(Math.max(1, ...items.map((item) => item.score)));
  const rows = items.map((item) => [
    renderMonospace(formatOpName(item)),
    h(
      "span",
      { class: "nowrap" },
      h("progress", { class: "score", max, value: String(item.score), "aria-hidden": "true" }),
      item.score.toFixed(2),
    ),
    item.offered ? renderBadge("offered", "ok") : renderBadge("held back", "plain"),
  ]);
  return h("div", { class: "ranking" }, renderTable(["Item", "Score", "Offer"], rows));
}
