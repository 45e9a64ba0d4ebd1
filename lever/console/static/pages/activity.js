// The Activity page: filters, a chart, paginated audit records, and the conversations that have evidence.

import { callApi } from "../api.js";
import { h, escapeInvisible } from "../dom.js";
import {
  renderBadge,
  renderButton,
  renderCard,
  renderEmptyState,
  renderError,
  renderField,
  renderPageHeader,
  renderTable,
} from "../ui.js";
import { createChart } from "./activity-chart.js";
import { createEvidenceList } from "./activity-evidence.js";
import {
  renderSecondaryText,
  createFullWidthContainer,
  setRowKey,
  formatDuration,
  renderMonospace,
  formatOpName,
  throttleLoader,
  createRenderer,
  renderSelect,
  OUTCOME_VARIANTS,
} from "./common.js";

const PAGE_ROWS = 50;
const BUCKET_COUNT = 60;
const FILTER_DEBOUNCE_MS = 250;
const RECORDS_INTERVAL_MS = 300;
const CHART_INTERVAL_MS = 2000;
const SPANS = [
  ["900", "15 minutes"],
  ["3600", "1 hour"],
  ["86400", "24 hours"],
  ["604800", "7 days"],
  ["2592000", "30 days"],
  ["7776000", "90 days"],
  ["", "All records"],
];
const MAX_CHART_SPAN_SECONDS = 90 * 86400;

export default function (root, pageContext) {
  let paused = false;
  let cursors = []; // the `before` cursor of each page visited; empty on the newest page
  let nextCursor = null;
  const filters = createFilterForm(() => refresh([]), pageContext.signal);
  const [rows, chart, evidence] = [createFullWidthContainer(), createChart(pageContext.signal), createEvidenceList()];
  const updateRows = createRenderer(rows, (records) => renderAuditTable(records, filters.set));
  const [pageLabel, errorContainer] = [h("span", { class: "secondary" }), h("div", { class: "stack" })];
  const pauseButton = renderButton("Pause", () => {
    paused = !paused;
    pauseButton.textContent = paused ? "Resume" : "Pause";
    updateStatus();
    return paused || refresh(cursors);
  });
  const previousButton = renderButton("Newer", () => cursors.length && goToPage(cursors.slice(0, -1)));
  const nextButton = renderButton("Older", () => nextCursor && goToPage([...cursors, nextCursor]));
  const state = h("span", { role: "status" });
  const evidenceCard = Object.assign(renderCard("Evidence", evidence.node), { tabIndex: -1 });
  root.append(
    renderPageHeader(
      "Activity",
      "Every call, token and change that is on record.",
      state,
      pauseButton,
      renderButton("Go to evidence", () => evidenceCard.focus()),
    ),
    h(
      "div",
      { class: "stack" },
      h("div", { class: "card" }, filters.node),
      errorContainer,
      renderCard("Calls", chart.node),
      renderCard("Audit trail", rows, h("div", { class: "button-row" }, pageLabel, previousButton, nextButton)),
      evidenceCard,
    ),
  );

  function updateStatus() {
    const text = paused ? "Paused" : cursors.length ? "Older page" : "Live";
    if (state.textContent !== text) state.replaceChildren(renderBadge(text, text === "Live" ? "ok" : "plain"));
    pageLabel.textContent = `Page ${cursors.length + 1}, newest first`;
    previousButton.setAttribute("aria-disabled", String(!cursors.length));
    nextButton.setAttribute("aria-disabled", String(!nextCursor));
  }
  const loadRows = createLatestOnlyLoader(
    () => {
      const { span, where } = filters.read();
      const since = span ? Date.now() / 1000 - span : null;
      return callApi("audit", { where: { ...where, since }, before: cursors.at(-1) ?? null, limit: PAGE_ROWS });
    },
    ({ records, before }) => {
      nextCursor = before;
      updateRows(records);
      updateStatus();
    },
  );
  const loadChart = createLatestOnlyLoader(() => {
    const { span, where } = filters.read();
    return callApi("activity", { where, span: span || MAX_CHART_SPAN_SECONDS, buckets: BUCKET_COUNT });
  }, chart.update);
  const loadSummaries = () => Promise.all([loadChart(), evidence.load()]);

  async function goToPage(newCursors) {
    cursors = newCursors;
    await loadRows();
    rows.scrollIntoView({ block: "nearest" });
  }
  async function refresh(newCursors) {
    cursors = newCursors;
    try {
      await Promise.all([loadRows(), loadSummaries()]);
      errorContainer.replaceChildren();
    } catch (error) {
      errorContainer.replaceChildren(renderError(error));
    }
  }
  const isInactive = () => paused || pageContext.signal.aborted;
  pageContext.watchData(
    ["audit"],
    throttleLoader(() => isInactive() || cursors.length || loadRows(isInactive), RECORDS_INTERVAL_MS),
  );
  pageContext.watchData(
    ["audit"],
    throttleLoader(() => isInactive() || loadSummaries(), CHART_INTERVAL_MS),
  );
}

/** Return a loader that discards a response if a later request has started or the caller has cancelled. */
function createLatestOnlyLoader(fetchData, onResponse) {
  let latestRequestId = 0;
  return async (isCancelled = () => false) => {
    const requestId = ++latestRequestId;
    const response = await fetchData();
    if (requestId === latestRequestId && !isCancelled()) onResponse(response);
  };
}

function createFilterForm(onChange, signal) {
  let timer;
  const applyNow = () => {
    clearTimeout(timer);
    onChange();
  };
  const applyDebounced = () => {
    clearTimeout(timer);
    timer = setTimeout(onChange, FILTER_DEBOUNCE_MS);
  };
  signal.addEventListener("abort", () => clearTimeout(timer));
  const renderSearchInput = () =>
    h("input", {
      type: "search",
      autocomplete: "off",
      autocapitalize: "off",
      spellcheck: "false",
      placeholder: "any",
      oninput: applyDebounced,
    });
  const outcome = renderSelect([["", "any"], ...Object.keys(OUTCOME_VARIANTS).map((name) => [name, name])], {
    onchange: applyNow,
  });
  const controls = {
    agent: renderSearchInput(),
    tool: renderSearchInput(),
    op: renderSearchInput(),
    outcome,
    conversation: renderSearchInput(),
    token: renderSearchInput(),
  };
  const span = renderSelect(SPANS, { onchange: applyNow });
  span.value = "3600";
  const clearButton = renderButton("Clear filters", () => {
    for (const control of Object.values(controls)) control.value = "";
    applyNow();
  });
  const fields = Object.entries(controls).map(([name, control]) =>
    renderField(name[0].toUpperCase() + name.slice(1), control),
  );
  return {
    node: h(
      "div",
      { class: "filters", role: "search", "aria-label": "Filters" },
      fields,
      renderField("Span", span),
      clearButton,
    ),
    read() {
      const provided = Object.entries(controls).map(([name, control]) => [name, control.value.trim()]);
      return { span: Number(span.value), where: Object.fromEntries(provided.filter(([, value]) => value)) };
    },
    set(name, value) {
      controls[name].value = value;
      applyNow();
    },
  };
}

function renderAuditTable(records, setFilter) {
  if (!records.length)
    return renderEmptyState(
      "No record matches",
      "A filter takes a whole name. Clear the filters, or choose a longer span.",
    );
  return renderTable(
    ["Time", "Agent", "Action", "Outcome", "Took", "Rule and token", "Conversation"],
    records.map((record) => renderRecordRow(record, setFilter)),
  );
}

function renderRecordRow(record, setFilter) {
  const { id, time, agent, action, outcome, reason, detail, ms, rule, by, conversation, turn: goToPage } = record;
  const renderFilterButton = (name, value) => {
    const props = {
      type: "button",
      class: "filter-link",
      title: `Show only this ${name}`,
      onclick: () => setFilter(name, value),
    };
    return value ? h("button", props, escapeInvisible(value)) : null;
  };
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  const renderCell = (...parts) => (parts.some(Boolean) ? h("div", parts.filter(Boolean)) : "");
  return setRowKey(id, [
    h(
      "time",
      { datetime: time, title: time },
      date.toLocaleTimeString([], { hour12: false }),
      isToday ? null : renderSecondaryText(date.toLocaleDateString()),
    ),
    renderCell(renderFilterButton("agent", agent)),
    renderCell(
      `${action} `,
      renderMonospace(formatOpName(record)),
      detail && renderSecondaryText(escapeInvisible(detail)),
    ),
    renderCell(
      renderBadge(outcome, OUTCOME_VARIANTS[outcome] ?? "plain"),
      reason && renderSecondaryText(escapeInvisible(reason)),
    ),
    ms ? h("span", { class: "nowrap" }, formatDuration(ms)) : "",
    renderCell(
      rule && h("div", escapeInvisible(rule)),
      record.token_id && renderSecondaryText(renderFilterButton("token", record.token_id), by ? ` from ${by}` : null),
    ),
    renderCell(
      renderFilterButton("conversation", conversation),
      goToPage && renderSecondaryText(`turn ${escapeInvisible(goToPage)}`),
    ),
  ]);
}
