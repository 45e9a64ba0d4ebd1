// The page of one tool: its state, ops, configuration and log.

import { callApi, session } from "../api.js";
import { setChildren, h, escapeInvisible, renderIfChanged } from "../dom.js";
import {
  renderButton,
  renderCard,
  renderCodeBlock,
  confirmAction,
  formatCount,
  renderEmptyState,
  renderNotice,
  renderPageHeader,
  showToast,
} from "../ui.js";
import { openLoginDialog } from "./tool-login.js";
import { createOpList } from "./tool-ops.js";
import {
  renderAutostartToggle,
  renderConnectionButtons,
  reviveLargeNumber,
  renderDefinitionList,
  renderSegmentedControl,
  renderStateBadge,
} from "./tool-components.js";
import { createChangeList } from "./tool-review.js";
import { openEditDialog } from "./tools-add.js";
import { joinCommand } from "./tools-entry.js";

const LOG_LINE_COUNT = 500;
const SETTING_LABELS = {
  source: "Defined at",
  transport: "Transport",
  command: "Command",
  cwd: "Working folder",
  url: "URL",
  host: "Service host",
  address: "Address",
  env: "Environment",
  headers: "Headers",
  gate: "Gate",
  allowed_values: "Allowed values",
  relay: "May ask agents for",
  protocol: "Protocol",
  timeout: "Timeout, in seconds",
  shared: "Shared by agents",
  pin: "Pinned definitions",
  sandbox: "Sandbox",
};

async function deleteTool(name) {
  if (
    !(await confirmAction(
      `Delete ${name}?`,
      "This stops it, and deletes its entry, grants, approvals, stored secrets and login, and the data in its sandbox homes.",
      "Delete",
    ))
  )
    return;
  await callApi("remove", { tool: name });
  location.hash = "#/tools";
  showToast(`Deleted ${name}.`);
}

function renderHeader(tool, canLogIn, refresh) {
  const { name } = tool;
  const summaryParts = [
    tool.plugin ? `plugin ${escapeInvisible(tool.plugin)}` : tool.group,
    tool.transport,
    `${tool.enabled_count.toLocaleString("en")} of ${formatCount(tool.op_count, "op")} enabled`,
  ];
  return [
    renderPageHeader(
      name,
      [renderStateBadge(tool.state), " ", summaryParts.join(" · ")],
      renderAutostartToggle(tool, "Autostart", refresh),
      renderConnectionButtons(tool, refresh),
      canLogIn && renderButton("Log in", () => openLoginDialog(name, refresh), { ownerOnly: true }),
      tool.managed && renderButton("Edit", () => openEditDialog(name, refresh), { ownerOnly: true }),
      tool.managed && renderButton("Delete", () => deleteTool(name), { variant: "bad", ownerOnly: true }),
    ),
    tool.error && renderNotice("bad", tool.error, session.isOwner && "The log may say more."),
  ];
}

function formatSetting(key, value) {
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (Array.isArray(value)) return key === "command" ? joinCommand(value) : value.join(", ");
  if (typeof value !== "object" || value == null) return String(value ?? "");
  return Object.entries(value)
    .map(([name, item]) => `${name}: ${typeof item === "string" ? item : JSON.stringify(item)}`)
    .join("\n");
}

function renderConfiguration(config, managed, revealButton) {
  const pairs = Object.entries(SETTING_LABELS)
    .map(([key, label]) => [label, formatSetting(key, config[key])])
    .filter(([, text]) => text);
  return [
    renderDefinitionList(pairs.map(([label, text]) => [label, h("code", escapeInvisible(text))])),
    h(
      "div",
      { class: "actions" },
      revealButton,
      h("small", "Secrets are never shown.", !managed && " This entry is changed in its file, not here."),
    ),
  ];
}

function createLogView(name) {
  const container = h("div");
  async function load() {
    const { lines } = await callApi("logs", { tool: name, lines: LOG_LINE_COUNT });
    const previousBlock = container.querySelector("pre");
    const scrollTop =
      previousBlock && previousBlock.scrollHeight - previousBlock.scrollTop > previousBlock.clientHeight + 2
        ? previousBlock.scrollTop
        : null;
    renderIfChanged(container, lines, () =>
      lines.length
        ? renderCodeBlock(lines.join("\n"))
        : renderEmptyState("The log is empty", "What the server writes to its standard error appears here."),
    );
    const currentBlock = container.querySelector("pre");
    if (currentBlock) currentBlock.scrollTop = scrollTop ?? currentBlock.scrollHeight;
  }
  const toolbar = h(
    "div",
    { class: "actions" },
    renderButton("Refresh", load),
    h("small", `The last ${LOG_LINE_COUNT} lines, with secrets masked.`),
  );
  return { load, element: renderCard(null, container, toolbar) };
}

export default function (root, pageContext) {
  const [name = ""] = pageContext.args;
  const [header, settings, view, body] = [0, 1, 2, 3].map(() => h("div", { class: "stack" }));
  header.dataset.key = settings.dataset.key = name;
  const refresh = () => load();
  const [changes, ops, log] = [createChangeList(name, refresh), createOpList(name, refresh), createLogView(name)];
  const views = {
    Ops: ops.element,
    Configuration: renderCard(null, settings),
    ...(session.isOwner && { Log: log.element }),
  };
  let reveal = false;

  const tabs = renderSegmentedControl("View", Object.keys(views), (selectedView) => {
    setChildren(view, views[selectedView]);
    if (selectedView === "Log") refresh();
  });
  function toggleReveal() {
    reveal = !reveal;
    return refresh();
  }
  setChildren(view, views.Ops);
  root.append(h("a", { class: "back", href: "#/tools" }, "← All tools"), body);

  const load = pageContext.watchData(["tools"], async () => {
    const revealed = reveal;
    const { tools } = await callApi("tools", { tool: name, reveal: revealed }, { reviver: reviveLargeNumber }).catch(
      (error) => {
        if (error.status === 400) setChildren(body);
        throw error;
      },
    );
    const { operations, instructions, config, ...tool } = tools[0];
    const canLogIn = Boolean(config.url) && !config.command.length && tool.transport !== "captool";
    renderIfChanged(header, [tool, canLogIn], () => renderHeader(tool, canLogIn, refresh));
    renderIfChanged(settings, [config, tool.managed, revealed], () =>
      renderConfiguration(
        config,
        tool.managed,
        renderButton(revealed ? "Hide endpoints" : "Reveal endpoints", toggleReveal, { ownerOnly: true }),
      ),
    );
    changes.update([...instructions.withheld, ...operations.flatMap((op) => op.withheld)]);
    ops.update(operations, instructions.text, tool.listed_from);
    setChildren(body, header, changes.element, tabs, view);
    if (log.element.isConnected) await log.load();
  });
}
