// The Agents page: agents, their grants and their active delegations.

import { callApi, session } from "../api.js";
import { h, escapeInvisible } from "../dom.js";
import {
  renderRelativeTime,
  renderBadge,
  renderButton,
  renderCard,
  confirmAction,
  renderEmptyState,
  renderPageHeader,
  renderTable,
  showToast,
} from "../ui.js";
import { createGrantMatrix } from "./agents-matrix.js";
import {
  renderSecondaryText,
  renderCountdown,
  createFullWidthContainer,
  setRowKey,
  renderMonospace,
  formatOpName,
  throttleLoader,
  createRenderer,
  startCountdowns,
} from "./common.js";

const STATE_VARIANTS = { enrolled: "ok", revoked: "bad", "not enrolled": "plain" };
const LAST_USE_INTERVAL_MS = 2000;

export default function (root, pageContext) {
  const [agentContainer, delegationContainer, grantMatrix] = [
    createFullWidthContainer(),
    createFullWidthContainer(),
    createGrantMatrix(),
  ];
  const agentData = { agents: null, uses: null };
  const updateAgents = createRenderer(agentContainer, (data) => renderAgentTable(data, revoke));
  const updateDelegations = createRenderer(delegationContainer, (data) => renderDelegationTable(data, revoke));
  root.append(
    renderPageHeader("Agents", "Who may do what. Grants are written in the config, and each names its line."),
    renderCard("Grants", grantMatrix.node),
    renderCard("Enrolment", agentContainer),
    renderCard("Live delegations", delegationContainer),
  );
  startCountdowns(root, pageContext.signal);

  async function loadDelegations() {
    updateDelegations((await callApi("delegations")).delegations);
  }
  async function load() {
    const [overview] = await Promise.all([callApi("agents"), loadDelegations()]);
    agentData.agents = overview.agents;
    grantMatrix.update(overview);
    updateAgents(agentData);
  }
  async function loadUses() {
    [{ agents: agentData.uses }] = await Promise.all([callApi("last_use"), loadDelegations()]);
    if (agentData.agents) updateAgents(agentData);
  }
  async function revoke(title, consequence, target) {
    if (!(await confirmAction(title, consequence, "Revoke"))) return;
    showToast((await callApi("revoke", target)).message, "ok");
    await load();
  }
  pageContext.watchData(["agents", "tools"], load);
  pageContext.watchData(["audit"], throttleLoader(loadUses, LAST_USE_INTERVAL_MS));
}

const renderRevokeButton = (name, onclick) =>
  renderButton("Revoke", onclick, { variant: "bad", ownerOnly: true, "aria-label": `Revoke ${name}` });

/** Render a table whose last column holds action buttons. Viewers do not get that column. */
function renderTableWithActions(headers, rows) {
  return session.isOwner
    ? renderTable([...headers, ""], rows)
    : renderTable(
        headers,
        rows.map((row) => row.slice(0, -1)),
      );
}

function renderAgentTable({ agents, uses }, revoke) {
  const consequence =
    "Its calls stop now. Its keys, tickets and tokens, and the delegations to and from it, never work again. " +
    "It needs a new ticket to come back.";
  const rows = agents.map(({ name, state, renewed, read_only, egress }) =>
    setRowKey(name, [
      h("div", h("strong", escapeInvisible(name)), " ", read_only ? renderBadge("read-only", "info") : null),
      h(
        "div",
        renderBadge(state, STATE_VARIANTS[state]),
        renewed
          ? renderSecondaryText("certified ", renderRelativeTime(renewed))
          : renderSecondaryText(renderMonospace(`lever ticket ${name}`)),
      ),
      uses ? renderLastUse(Object.hasOwn(uses, name) && uses[name]) : renderSecondaryText("…"),
      egress.length
        ? h(
            "div",
            egress.map(({ to, source }) => h("div", { title: source }, renderMonospace(to))),
          )
        : renderSecondaryText("none"),
      state === "revoked"
        ? null
        : renderRevokeButton(name, () => revoke(`Revoke ${name}?`, consequence, { agent: name })),
    ]),
  );
  return renderTableWithActions(["Agent", "State", "Last use", "Egress"], rows);
}

function renderLastUse(use) {
  return use
    ? h("div", renderRelativeTime(use.time), renderSecondaryText(`${use.action} `, renderMonospace(formatOpName(use))))
    : renderSecondaryText("none on record");
}

function renderDelegationTable(delegations, revoke) {
  if (!delegations.length)
    return renderEmptyState("No live delegations", "An agent with a delegate grant can hand an op to another.");
  const rows = delegations.map((delegation) => {
    const consequence = `${delegation.to} loses this token for ${escapeInvisible(formatOpName(delegation))} now. ${delegation.by} can still delegate it again.`;
    return setRowKey(delegation.id, [
      escapeInvisible(`${delegation.by} → ${delegation.to}`),
      h("div", renderMonospace(formatOpName(delegation)), renderSecondaryText(renderMonospace(delegation.id))),
      renderConditions(delegation),
      renderCountdown(delegation.expires),
      renderRevokeButton(`delegation ${delegation.id}`, () =>
        revoke("Revoke this delegation?", consequence, { token: delegation.id }),
      ),
    ]);
  });
  return renderTableWithActions(["From and to", "Op and token", "Rules", "Expires"], rows);
}

function renderConditions({ any_of, all_of }) {
  const alternatives = any_of.every((rules) => rules.length) ? any_of.map((rules) => rules.join(" and ")) : [];
  const lines = [
    alternatives.length > 1 ? `(${alternatives.join(") or (")})` : alternatives[0],
    ...all_of.flat(),
  ].filter(Boolean);
  return lines.length
    ? h(
        "div",
        lines.map((line) => h("div", renderMonospace(line))),
      )
    : renderSecondaryText("none");
}
