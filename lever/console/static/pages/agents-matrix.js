// The grant matrix: a row per tool or LLM, a column per agent. On narrow screens each row becomes a list of agents.

import { h, escapeInvisible } from "../dom.js";
import { renderBadge, renderButton, formatCount, renderEmptyState, renderField } from "../ui.js";
import { renderSecondaryText, renderMonospace, createRenderer } from "./common.js";

const AGENTS_PER_PAGE = 12;
const MAX_EXPANDED_OPS = 6;

export function createGrantMatrix() {
  let overview;
  let offset = 0;
  const renderSearchInput = () => h("input", { type: "search", autocomplete: "off", oninput: () => movePage(-offset) });
  const [toolFilter, agentFilter] = [renderSearchInput(), renderSearchInput()];
  const container = h("div", {
    class: "matrix-box",
    tabindex: "0",
    role: "region",
    "aria-label": "Grants by tool and agent",
  });
  const updateGrid = createRenderer(container, renderGrid);
  const pageLabel = h("span", { class: "secondary", role: "status" });
  const [previousButton, nextButton] = [
    renderButton("Previous agents", () => movePage(-AGENTS_PER_PAGE)),
    renderButton("Next agents", () => movePage(AGENTS_PER_PAGE)),
  ];

  function movePage(offsetDelta) {
    if (!overview) return;
    const matchesFilter = (text, input) => text.toLowerCase().includes(input.value.trim().toLowerCase());
    const agents = overview.agents.filter(({ name }) => matchesFilter(name, agentFilter));
    if (offset + offsetDelta >= 0 && offset + offsetDelta < agents.length) offset += offsetDelta;
    if (offset >= agents.length) offset = 0;
    const visibleAgents = agents
      .slice(offset, offset + AGENTS_PER_PAGE)
      .map(({ name, state, read_only, grants }) => ({ name, state, read_only, grants }));
    const listToolGrants = (name) => agents.flatMap((agent) => getGrants(agent, name));
    const tools = overview.tools.filter(
      ({ name }) =>
        (matchesFilter(name, toolFilter) ||
          listToolGrants(name).some(({ ops }) => ops?.some((op) => matchesFilter(op, toolFilter)))) &&
        (!agentFilter.value.trim() || listToolGrants(name).length),
    );
    const isPaginated = agents.length > AGENTS_PER_PAGE;
    previousButton.hidden = nextButton.hidden = !isPaginated;
    const range = isPaginated ? `${offset + 1} to ${offset + visibleAgents.length} of ` : "";
    pageLabel.textContent = `${tools.length} of ${overview.tools.length} tools and models, ${range}${formatCount(agents.length, "agent")}`;
    updateGrid({ tools, agents: visibleAgents, hasTools: overview.tools.length > 0 });
  }

  const filters = h(
    "div",
    { class: "filters matrix-filters" },
    renderField("Tool, model or op", toolFilter),
    renderField("Agent", agentFilter),
  );
  return {
    node: h(
      "div",
      { class: "stack" },
      filters,
      container,
      h("div", { class: "button-row" }, pageLabel, previousButton, nextButton),
    ),
    update(data) {
      overview = data;
      movePage(0);
    },
  };
}

const getGrants = (agent, tool) => (Object.hasOwn(agent.grants, tool) ? agent.grants[tool] : []);

function renderGrid({ tools, agents, hasTools }) {
  if (!hasTools)
    return renderEmptyState("There are no tools yet", "Add one on the Tools page, then grant it in the config.");
  if (!tools.length || !agents.length) return renderEmptyState("No grant matches", "Change or clear the filters.");
  const columnHeaders = agents.map((agent) =>
    h("th", { scope: "col" }, escapeInvisible(agent.name), " ", renderAgentBadges(agent)),
  );
  return h(
    "table",
    { class: "matrix" },
    h("thead", h("tr", h("th", { scope: "col" }, "Tool or model"), columnHeaders)),
    h(
      "tbody",
      tools.map((tool) =>
        h(
          "tr",
          renderRowHeader(tool),
          agents.map((agent) => renderCell(agent, tool.name)),
        ),
      ),
    ),
  );
}

function renderAgentBadges({ state, read_only }) {
  return [
    read_only ? renderBadge("read-only", "info") : null,
    state === "revoked" ? renderBadge("revoked", "bad") : null,
  ];
}

function renderRowHeader({ name, kind, rules }) {
  const toolRules = rules.map((rule) => renderSecondaryText("always ", renderMonospace(rule)));
  return h(
    "th",
    { scope: "row" },
    escapeInvisible(name),
    " ",
    kind === "model" ? renderBadge("model", "plain") : null,
    toolRules,
  );
}

function renderCell(agent, tool) {
  const grants = getGrants(agent, tool);
  if (!grants.length) return h("td", { class: "no-grant" }, "–");
  const agentLabel = h("div", { class: "matrix-agent" }, escapeInvisible(agent.name), " ", renderAgentBadges(agent));
  return h(
    "td",
    agentLabel,
    grants.map((grant) => renderGrant(grant)),
  );
}

function renderGrant({ kind, holder, to, ops, rules, source, ask, limit = [], record }) {
  const kindDescription = { delegate: `may only delegate, to ${to.join(", ")}`, receive: `if ${holder} delegates it` }[
    kind
  ];
  const obligationBadges = [
    ask && renderBadge("ask", "warn"),
    ...limit.map((rateLimit) => renderBadge(rateLimit, "plain")),
    record && renderBadge("record", "info"),
  ];
  return h(
    "div",
    { class: `grant ${kind}` },
    renderOpNames(ops),
    kindDescription ? h("div", kindDescription) : null,
    rules.map((rule) => h("div", h("span", { class: "secondary" }, "where "), renderMonospace(rule))),
    h("div", { class: "grant-terms" }, obligationBadges.filter(Boolean), renderSecondaryText(escapeInvisible(source))),
  );
}

function renderOpNames(ops) {
  if (!ops) return h("strong", "every enabled op");
  const names = h("strong", renderMonospace(ops.join(", ")));
  return ops.length > MAX_EXPANDED_OPS ? h("details", h("summary", formatCount(ops.length, "op")), names) : names;
}
