// Components and formatters shared by the pages.

import { h, escapeInvisible, renderIfChanged } from "../dom.js";

/** The badge variant of each audit outcome. */
export const OUTCOME_VARIANTS = {
  ok: "ok",
  refused: "bad",
  error: "warn",
  started: "info",
  asked: "info",
  cancelled: "plain",
  interrupted: "warn",
  allowed: "ok",
  denied: "bad",
  unanswered: "warn",
  withdrawn: "plain",
};

/** Return a function that re-renders `container` when its `data` argument changes. */
export const createRenderer = (container, render) => (data) => renderIfChanged(container, data, () => render(data));

/** Set the key by which a table row keeps its focus across renders. */
export const setRowKey = (key, cells) => Object.assign(cells, { key });

export const renderMonospace = (text) => h("span", { class: "mono" }, escapeInvisible(text));
export const renderSecondaryText = (...children) => h("div", { class: "secondary" }, ...children);
/** Create a container that extends to the edges of its card. */
export const createFullWidthContainer = () => h("div", { class: "full-width" });
export const formatOpName = ({ tool, op }) => [tool, op].filter(Boolean).join(".");

export function formatDuration(ms) {
  if (ms >= 1000) return `${(ms / 1000).toFixed(1)} s`;
  return `${ms < 10 ? ms.toFixed(1) : Math.round(ms)} ms`;
}

/** Render a select element. `options` is an array of [value, label] pairs. */
export function renderSelect(options, props = {}) {
  return h(
    "select",
    props,
    options.map(([value, label]) => h("option", { value }, label)),
  );
}

/** Render `text` in a focusable, scrollable block. */
export function renderScrollableText(label, text) {
  return h("pre", { class: "code", tabindex: "0", role: "group", "aria-label": label }, text);
}

/** Render the time remaining until `expires`, in Unix seconds. `startCountdowns` updates it. */
export function renderCountdown(expires) {
  return h(
    "span",
    { class: "countdown", role: "timer", "data-expires": String(expires) },
    formatTimeRemaining(expires),
  );
}

export function startCountdowns(root, signal) {
  const timer = setInterval(() => {
    for (const element of root.querySelectorAll("[data-expires]"))
      element.textContent = formatTimeRemaining(Number(element.dataset.expires));
  }, 1000);
  signal.addEventListener("abort", () => clearInterval(timer));
}

function formatTimeRemaining(expires) {
  const seconds = Math.ceil(expires - Date.now() / 1000);
  if (seconds <= 0) return "expired";
  if (seconds >= 3600) return `${Math.floor(seconds / 3600)} h ${Math.floor((seconds % 3600) / 60)} min left`;
  return `${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")} left`;
}

/** Throttle `load`, which may scan the whole audit log: wait `minIntervalMs` or 4 times its duration, if longer. */
export function throttleLoader(load, minIntervalMs) {
  let nextStartTime = 0;
  return async () => {
    const delayMs = nextStartTime - performance.now();
    if (delayMs > 0) await new Promise((resolve) => setTimeout(resolve, delayMs));
    const startTime = performance.now();
    await load();
    nextStartTime = performance.now() + Math.max(minIntervalMs, 4 * (performance.now() - startTime));
  };
}
