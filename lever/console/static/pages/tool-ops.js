// The paginated list of a tool's ops. An op's details are rendered when it is expanded.

import { callApi } from "../api.js";
import { setChildren, h, escapeInvisible, renderIfChanged } from "../dom.js";
import { renderIcon } from "../icons.js";
import {
  renderBadge,
  renderButton,
  renderCard,
  renderCodeBlock,
  renderEmptyState,
  renderNotice,
  renderTable,
  showToast,
} from "../ui.js";
import { openTestDialog } from "./tool-call.js";
import { renderLabelBadge, renderControlledToggle, formatNumber } from "./tool-components.js";
import { approveForReadOnlyAgents } from "./tool-review.js";

const OPS_PER_PAGE = 50;
const SUMMARY_CHARS = 200;
const OP_FILTERS = {
  "All ops": () => true,
  Enabled: (op) => op.enabled,
  Disabled: (op) => !op.enabled,
  "Read-only": (op) => op.label === "read-only",
  "Not read-only": (op) => op.label !== "read-only",
};
const LISTING_SOURCE_HINTS = {
  record: "These are the definitions that were last approved.",
  config: "These are only the ops that its config names.",
};

function renderOpDetails(tool, op) {
  const renderParameterRow = (parameter) => [
    [h("code", escapeInvisible(parameter.name)), parameter.required && h("small", " required")],
    escapeInvisible(parameter.type) || "any",
    escapeInvisible(parameter.description),
  ];
  const annotations = Object.entries(op.annotations).map(([key, value]) =>
    h("code", { class: "chip" }, escapeInvisible(`${key}: ${JSON.stringify(value)}`)),
  );
  return [
    h("p", { class: "description" }, escapeInvisible(op.description) || "The server gives no description."),
    op.parameters.length
      ? renderTable(["Parameter", "Type", "Description"], op.parameters.map(renderParameterRow))
      : h("small", "It takes no parameters."),
    h("div", { class: "actions" }, annotations),
    h(
      "div",
      { class: "actions" },
      renderButton("Test this op", () => openTestDialog(tool, op), { ownerOnly: true }),
    ),
  ];
}

function renderOpToggles(tool, op, refresh) {
  const setEnabled = (isOn) => callApi(isOn ? "enable" : "disable", { tool, ops: [op.name] });
  const setReadOnlyApproved = (isOn) =>
    isOn ? approveForReadOnlyAgents(tool, op.name) : callApi("withdraw", { tool, op: op.name });
  const [name, hasReadOnlyToggle] = [escapeInvisible(op.name), op.label === "read-only" || op.read_only_approved];
  return [
    h(
      "div",
      op.withheld.length > 0 && renderBadge("withheld", "bad"),
      !op.listed && renderBadge("not listed"),
      renderLabelBadge(op.label),
    ),
    h("div", renderControlledToggle("Enabled", `Enabled: ${name}`, op.enabled, setEnabled, refresh)),
    h(
      "div",
      hasReadOnlyToggle &&
        renderControlledToggle(
          "Read-only agents",
          `Read-only agents: ${name}`,
          op.read_only_approved,
          setReadOnlyApproved,
          refresh,
        ),
    ),
  ];
}

function createOpRow(tool, name, refresh) {
  const [summary, controls, body] = [
    h("small"),
    h("div", { class: "op-controls" }),
    h("div", { class: "stack op-body", hidden: true }),
  ];
  const toggleDetails = () => ((body.hidden = !body.hidden), update(currentOp));
  const expandButton = h(
    "button",
    { type: "button", class: "op-name", onclick: toggleDetails },
    renderIcon("chevron"),
    h("span", h("code", escapeInvisible(name)), summary),
  );
  const element = h(
    "li",
    { class: "op", "data-key": name },
    h("div", { class: "op-header" }, expandButton, controls),
    body,
  );
  let currentOp;
  function update(op) {
    currentOp = op;
    expandButton.ariaExpanded = String(!body.hidden);
    renderIfChanged(summary, op.description, () => escapeInvisible(op.description.slice(0, SUMMARY_CHARS)));
    renderIfChanged(controls, op, () => renderOpToggles(tool, op, refresh));
    if (!body.hidden)
      renderIfChanged(body, [op.description, op.schema, op.annotations, op.parameters], () =>
        renderOpDetails(tool, op),
      );
    return element;
  }
  return update;
}

export function createOpList(tool, refresh) {
  const [sourceNotice, list, emptyState, instructionsContainer, pageLabel] = [
    h("div", { class: "stack" }),
    h("ul", { class: "ops" }),
    h("div", { class: "stack" }),
    h("div", { class: "stack" }),
    h("small", { role: "status" }),
  ];
  const rows = new Map();
  let [ops, page] = [[], 0];
  const goToPage = (pageIndex) => ((page = pageIndex), render());
  const filter = h("input", {
    type: "search",
    placeholder: "Filter ops",
    "aria-label": "Filter ops",
    oninput: () => goToPage(0),
  });
  const filterSelect = h(
    "select",
    { "aria-label": "Show", onchange: () => goToPage(0) },
    Object.keys(OP_FILTERS).map((name) => h("option", name)),
  );
  const [previousButton, nextButton] = [
    renderButton("Previous", () => goToPage(page - 1)),
    renderButton("Next", () => goToPage(page + 1)),
  ];

  async function refreshListing() {
    const { tools } = await callApi("tools", { tool, refresh: true });
    await refresh();
    if (tools[0].listed_from === "server") showToast(`Listed ${tool} again.`);
    else showToast(`${tool} did not list its ops. Connect it first.`, "warn");
  }

  function render() {
    const text = filter.value.trim().toLowerCase();
    const matches = ops.filter(
      (op) => OP_FILTERS[filterSelect.value](op) && `${op.name}\n${op.description}`.toLowerCase().includes(text),
    );
    const lastPage = Math.max(0, Math.ceil(matches.length / OPS_PER_PAGE) - 1);
    page = Math.max(0, Math.min(page, lastPage));
    const visibleOps = matches.slice(page * OPS_PER_PAGE, (page + 1) * OPS_PER_PAGE);
    for (const { name } of visibleOps) if (!rows.has(name)) rows.set(name, createOpRow(tool, name, refresh));
    setChildren(
      list,
      visibleOps.map((op) => rows.get(op.name)(op)),
    );
    setChildren(
      emptyState,
      !matches.length &&
        (ops.length
          ? renderEmptyState("No op matches", "Change or clear the filter.")
          : renderEmptyState("No ops", "Connect the tool, then list again.")),
    );
    pageLabel.textContent = matches.length
      ? `${formatNumber(page * OPS_PER_PAGE + 1)}–${formatNumber(page * OPS_PER_PAGE + visibleOps.length)} of ${formatNumber(matches.length)}`
      : "";
    previousButton.hidden = nextButton.hidden = !lastPage;
    [previousButton.disabled, nextButton.disabled] = [!page, page === lastPage];
  }

  function update(operations, instructions, source) {
    ops = operations;
    renderIfChanged(
      sourceNotice,
      source,
      () =>
        LISTING_SOURCE_HINTS[source] &&
        renderNotice("info", "The server has not listed its ops.", LISTING_SOURCE_HINTS[source]),
    );
    renderIfChanged(
      instructionsContainer,
      instructions ?? "",
      () => instructions && h("details", h("summary", "The server's instructions"), renderCodeBlock(instructions)),
    );
    render();
  }
  const toolbar = h(
    "div",
    { class: "toolbar" },
    filter,
    filterSelect,
    renderButton("List again", refreshListing, { ownerOnly: true }),
    h("div", { class: "actions pager" }, pageLabel, previousButton, nextButton),
  );
  return { update, element: renderCard(null, toolbar, sourceNotice, instructionsContainer, list, emptyState) };
}
