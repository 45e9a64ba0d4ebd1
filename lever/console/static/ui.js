// Shared UI components. Pass tool and agent text through `escapeInvisible`; `renderCodeBlock` does so itself.

import { session } from "./api.js";
import { h, escapeInvisible } from "./dom.js";
import { renderIcon } from "./icons.js";

const TOAST_DURATION_MS = 5000;
const ERROR_TOAST_DURATION_MS = 12000;
let lastId = 0;
const generateId = () => `ui-${++lastId}`;

export const renderPageHeader = (title, subtitle, ...actions) =>
  h(
    "header",
    { class: "page-header" },
    h("div", h("h1", title), subtitle && h("p", { class: "muted" }, subtitle)),
    h("div", { class: "actions" }, actions),
  );

export const renderCard = (title, ...children) => h("section", { class: "card" }, title && h("h2", title), children);

/** Render one statistic, for a container of class `stats`. */
export const renderStat = (label, value) => h("div", { class: "stat" }, h("span", label), h("strong", value));

export const renderBadge = (text, variant = "plain") => h("span", { class: `badge ${variant}` }, text);

export const renderCodeBlock = (text) => h("pre", { class: "code", tabindex: 0 }, escapeInvisible(text));

export const formatCount = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

/** Render `text`, with backtick-delimited spans as code elements. */
export const renderInlineCode = (text) =>
  escapeInvisible(text)
    .split(/`([^`\n]+)`/)
    .map((part, index) => (index % 2 ? h("code", part) : part));

/** Run `action` unless `control` is busy. The control stays enabled, because disabling it would remove the focus. */
async function runWhileBusy(control, action) {
  if (control.ariaBusy) return;
  control.ariaBusy = "true";
  try {
    await action();
  } catch (error) {
    showToast([error.message, error.fix].filter(Boolean).join("\n"), "bad");
  } finally {
    control.ariaBusy = null;
  }
}

/** Render a button. `variant` is primary, bad or quiet; other options become attributes. */
export function renderButton(label, onclick, { variant = "", ownerOnly = false, ...props } = {}) {
  if (ownerOnly && !session.isOwner) return null;
  const handleClick = (event) => {
    event.preventDefault();
    runWhileBusy(element, () => onclick(event));
  };
  const element = h("button", { type: "button", class: `button ${variant}`, onclick: handleClick, ...props }, label);
  return element;
}

/** Render a switch that reverts if `onchange` throws or returns false. A viewer gets only its state as text. */
export function renderToggle(label, checked, onchange, { name } = {}) {
  if (!session.isOwner) return h("span", { class: "toggle muted" }, label, label && ": ", checked ? "on" : "off");
  const input = h("input", { type: "checkbox", role: "switch", checked, "aria-label": name });
  input.addEventListener("click", (event) => input.ariaBusy && event.preventDefault());
  input.addEventListener("change", () =>
    runWhileBusy(input, async () => {
      const requested = input.checked;
      let isApplied = false;
      try {
        isApplied = (await onchange(requested)) !== false;
      } finally {
        if (!isApplied) input.checked = !requested;
      }
    }),
  );
  return h("label", { class: "toggle" }, input, label);
}

export function renderField(label, control, hint) {
  control.id ||= generateId();
  const hintElement = hint && h("small", { id: generateId() }, hint);
  if (hintElement) control.setAttribute("aria-describedby", hintElement.id);
  return h("div", { class: "field" }, h("label", { for: control.id }, label), control, hintElement);
}

/** Render `rows`, each an array of cells. A row with a `key` property keeps its focus across `setChildren`. */
export function renderTable(headers, rows) {
  const getColumnLabel = (index) => headers[index]?.textContent ?? headers[index];
  const renderRow = (cells) =>
    h(
      "tr",
      { "data-key": cells.key },
      cells.map((cell, index) => h("td", { "data-label": getColumnLabel(index) }, h("div", cell))),
    );
  return h(
    "div",
    { class: "table" },
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          headers.map((text) => h("th", { scope: "col" }, text)),
        ),
      ),
      h("tbody", rows.map(renderRow)),
    ),
  );
}

const renderText = (text) => (typeof text === "string" ? renderInlineCode(text) : text);

export const renderEmptyState = (title, hint, ...actions) =>
  h("div", { class: "empty" }, renderIcon("inbox"), h("strong", title), hint && h("p", renderText(hint)), actions);

export const renderNotice = (variant, title, hint) =>
  h(
    "div",
    { class: `notice ${variant}`, role: variant === "bad" ? "alert" : "status" },
    variant !== "ok" && renderIcon("alert"),
    h("div", h("strong", renderText(title)), hint && h("div", renderText(hint))),
  );

export const renderError = (error) => renderNotice("bad", error.message, error.fix);

/** Open a modal dialog and return its element, which is removed when it closes. */
export function openDialog(title, ...children) {
  const id = generateId();
  const closeButton = renderButton(renderIcon("close"), () => element.close(), {
    variant: "quiet",
    "aria-label": "Close",
  });
  const body = h("div", { class: "dialog-body" }, children);
  const element = h(
    "dialog",
    { "aria-labelledby": id, onclose: () => element.remove() },
    h("header", h("h2", { id }, title), closeButton),
    body,
  );
  document.body.append(element);
  element.showModal();
  body.querySelector("input:not([readonly]), textarea, select")?.focus();
  return element;
}

/** Show a confirmation dialog. Resolve to whether the user clicked the `confirmLabel` button. */
export function confirmAction(title, body, confirmLabel, { variant = "bad" } = {}) {
  const cancelButton = renderButton("Cancel", () => element.close());
  const confirmButton = renderButton(confirmLabel, () => element.close("yes"), { variant });
  const element = openDialog(
    title,
    h("div", renderText(body)),
    h("footer", { class: "actions" }, cancelButton, confirmButton),
  );
  cancelButton.focus();
  return new Promise((resolve) => element.addEventListener("close", () => resolve(element.returnValue === "yes")));
}

export const toastContainer = h("div", { class: "toasts", popover: "manual", "aria-live": "polite" });

export function showToast(text, variant = "ok") {
  const element = h("div", { class: `toast ${variant}` }, renderInlineCode(text));
  toastContainer.append(element);
  toastContainer.togglePopover(false); // reopening moves it above any open dialog in the top layer
  toastContainer.togglePopover(true);
  setTimeout(() => element.remove(), variant === "bad" ? ERROR_TOAST_DURATION_MS : TOAST_DURATION_MS);
}

function formatRelativeTime(date) {
  const seconds = Math.round((Date.now() - date) / 1000);
  const [unitSize, unit] =
    [
      [86400, "d"],
      [3600, "h"],
      [60, "min"],
      [1, "s"],
    ].find(([unitSeconds]) => Math.abs(seconds) >= unitSeconds) ?? [];
  if (!unitSize) return "just now";
  const duration = `${Math.floor(Math.abs(seconds) / unitSize)} ${unit}`;
  return seconds < 0 ? `in ${duration}` : `${duration} ago`;
}

/** Render a self-updating relative time. `time` is Unix seconds or an ISO 8601 string, and may be in the future. */
export function renderRelativeTime(time) {
  if (time == null) return h("span", { class: "muted" }, "never");
  const date = new Date(typeof time === "number" ? time * 1000 : time);
  return h(
    "time",
    { class: "ago", datetime: date.toISOString(), title: date.toLocaleString() },
    formatRelativeTime(date),
  );
}

setInterval(() => {
  for (const element of document.querySelectorAll("time.ago")) {
    const text = formatRelativeTime(new Date(element.dateTime));
    if (element.textContent !== text) element.textContent = text;
  }
}, 1000);
