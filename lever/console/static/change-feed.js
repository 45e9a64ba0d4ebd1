// Long-polls the change feed, and reloads each watcher whose topics have changed.

import { callApi } from "./api.js";

const RETRY_DELAY_MS = 2000;
const watchers = new Set();

/** Call `load` now and on each change of `topics`, never concurrently. Return a function that requests a reload. */
export function watchTopics(topics, load, signal) {
  let activeLoad, isStale;
  async function loadUntilCurrent() {
    try {
      while (isStale && !signal?.aborted) {
        isStale = false;
        await load();
      }
    } finally {
      activeLoad = null;
    }
  }
  function reload() {
    isStale = true;
    return (activeLoad ??= Promise.resolve().then(loadUntilCurrent));
  }
  const watcher = { topics, reload };
  if (!signal?.aborted) watchers.add(watcher);
  signal?.addEventListener("abort", () => watchers.delete(watcher));
  reload();
  return reload;
}

/** Resolve when the tab is visible. Browsers limit connections per host, so hidden tabs must not poll. */
export async function waitUntilVisible() {
  while (document.hidden)
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
}

export const waitBeforeRetry = () => new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));

/** Poll until the session ends. `onResult` receives each error, and null after each successful response. */
export async function pollChanges(lastVersions, onResult) {
  for (;;) {
    await waitUntilVisible();
    try {
      const { versions } = await callApi("changes", { seen: lastVersions });
      const wasDisconnected = !Object.keys(lastVersions).length;
      for (const { topics, reload } of watchers)
        if (wasDisconnected || topics.some((topic) => versions[topic] !== lastVersions[topic])) reload();
      lastVersions = versions;
      onResult(null);
    } catch (error) {
      onResult(error);
      if (error.status === 401) return;
      lastVersions = {};
      await waitBeforeRetry();
    }
  }
}
