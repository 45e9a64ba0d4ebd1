// Lists definitions that need approval. Each button approves only the digest of the diff displayed with it.

import { callApi } from "../api.js";
import { setChildren, h, escapeInvisible } from "../dom.js";
import { renderBadge, renderButton, renderCard, confirmAction, formatCount, showToast } from "../ui.js";

const INITIAL_CHANGE_COUNT = 5;
const DIFF_LINE_CLASSES = { "+": "added", "-": "removed" };

const renderDiff = (lines) =>
  h(
    "pre",
    { class: "code diff", tabindex: 0 },
    lines.map((line) => h("span", { class: DIFF_LINE_CLASSES[line[0]] }, escapeInvisible(line))),
  );

/** Show the definition that read-only agents would get, and approve it if the owner confirms. */
export async function approveForReadOnlyAgents(tool, op) {
  const { changes } = await callApi("review", { tool, op, read_only: true });
  const body = h(
    "div",
    { class: "stack" },
    h("p", "“Read-only” is the server's own claim. Approve it only if you believe that this op changes nothing."),
    changes.map((change) => renderDiff(change.diff)),
  );
  if (
    changes.length &&
    (await confirmAction(`Let read-only agents use ${escapeInvisible(op)}?`, body, "Approve", { variant: "primary" }))
  ) {
    await callApi("approve", { tool, digests: changes.map((change) => change.digest), read_only: true });
  }
}

export function createChangeList(tool, refresh) {
  const [title, list, footer] = [h("span"), h("div", { class: "stack" }), h("div", { class: "actions" })];
  const element = renderCard(
    title,
    h(
      "p",
      { class: "muted" },
      "Agents can't use these until you approve them. Read each: a description can steer a model.",
    ),
    list,
    footer,
  );
  element.classList.add("review");
  let [changes, renderedChanges, maxVisibleCount] = [[], new Map(), INITIAL_CHANGE_COUNT];

  async function approveChanges(selectedChanges) {
    await callApi("approve", { tool, digests: selectedChanges.map((change) => change.digest) }).finally(refresh);
    showToast(`Approved ${formatCount(selectedChanges.length, "definition")}.`);
  }

  function renderChange(change) {
    const name = change.op == null ? "The server's instructions" : escapeInvisible(change.op);
    return h(
      "div",
      { class: "change" },
      h(
        "div",
        { class: "actions" },
        h("h3", { class: "mono" }, name),
        renderBadge(change.change, "warn"),
        change.agents.length > 0 && h("small", `as listed for ${change.agents.join(", ")}`),
        renderButton("Approve", () => approveChanges([change]), {
          variant: "primary",
          ownerOnly: true,
          "aria-label": `Approve ${name}`,
          "data-key": change.digest,
        }),
      ),
      renderDiff(change.diff),
    );
  }

  function update(newChanges) {
    changes = newChanges;
    const visibleChanges = changes.slice(0, maxVisibleCount);
    renderedChanges = new Map(
      visibleChanges
        .map((change) => [JSON.stringify(change), change])
        .map(([key, change]) => [key, renderedChanges.get(key) ?? renderChange(change)]),
    );
    element.hidden = !changes.length;
    title.textContent = `${formatCount(changes.length, "change")} to review`;
    setChildren(list, [...renderedChanges.values()]);
    const showMore = () => ((maxVisibleCount *= 4), update(changes));
    setChildren(
      footer,
      changes.length > maxVisibleCount && renderButton("Show more changes", showMore),
      visibleChanges.length > 1 &&
        renderButton(`Approve the ${visibleChanges.length} shown`, () => approveChanges(visibleChanges), {
          ownerOnly: true,
        }),
    );
  }
  return { element, update };
}
