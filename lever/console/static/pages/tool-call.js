// The "Test this op" dialog. If the broker responds with `needs_confirmation`, it has not run the call.

import { callApi } from "../api.js";
import { setChildren, h, escapeInvisible } from "../dom.js";
import {
  renderBadge,
  renderButton,
  renderCodeBlock,
  confirmAction,
  openDialog,
  renderError,
  renderField,
  renderNotice,
} from "../ui.js";
import { createSchemaForm } from "./tool-form.js";
import { showResult, parseObject, renderSegmentedControl } from "./tool-components.js";
import { renderTextArea } from "./tools-entry.js";

const MAX_DISPLAYED_CHARS = 100_000;

const renderWriteWarning = (label) =>
  renderNotice(
    "warn",
    label === "unknown" ? "The server does not say whether this op changes anything." : "This op is write-capable.",
    "A test is a real call, with the tool's own credentials.",
  );

const renderTruncated = (text) => [
  renderCodeBlock(text.slice(0, MAX_DISPLAYED_CHARS)),
  text.length > MAX_DISPLAYED_CHARS &&
    h(
      "small",
      `Only the first ${MAX_DISPLAYED_CHARS.toLocaleString("en")} characters are shown. `,
      h("code", "lever call"),
      " prints it all.",
    ),
];

async function callOp(tool, op, text) {
  const body = { tool, op, arguments: text };
  let response = await callApi("call", body);
  if (response.needs_confirmation) {
    const confirmationBody = h("div", { class: "stack" }, renderWriteWarning(response.label), renderCodeBlock(text));
    if (!(await confirmAction(`Run ${escapeInvisible(op)}?`, confirmationBody, "Run it")))
      return h("p", { class: "muted" }, "Nothing was run.");
    response = await callApi("call", { ...body, confirmed: true });
  }
  return [
    h(
      "div",
      { class: "actions", role: "status" },
      h("h3", "Result"),
      response.ok ? renderBadge("succeeded", "ok") : renderBadge("failed", "bad"),
    ),
    renderTruncated(response.text),
    response.json !== response.text &&
      h("details", h("summary", "The whole result, as JSON"), renderTruncated(response.json)),
  ];
}

export function openTestDialog(tool, op) {
  const [form, jsonInput, result] = [
    createSchemaForm(op),
    renderTextArea("", { rows: 8 }),
    h("div", { class: "stack result" }),
  ];
  const [jsonField, container] = [
    renderField("Arguments", jsonInput, "Sent exactly as written."),
    h("div", form.element),
  ];
  let lastFormJson;

  function switchMode(mode) {
    if ((mode === "JSON") === jsonInput.isConnected) return true;
    try {
      if (mode === "JSON") jsonInput.value = lastFormJson = form.read(false);
      else if (jsonInput.value !== lastFormJson) {
        lastFormJson = null;
        form.write(parseObject(jsonInput.value, "The arguments"));
      }
    } catch (error) {
      setChildren(result, renderError(error));
      return false;
    }
    setChildren(result);
    return setChildren(container, mode === "JSON" ? jsonField : form.element);
  }

  function runOp() {
    setChildren(result);
    return showResult(result, () =>
      callOp(tool, op.name, jsonInput.isConnected ? jsonInput.value.trim() || "{}" : form.read(true)),
    );
  }
  openDialog(
    `Test ${escapeInvisible(op.name)}`,
    h(
      "form",
      { class: "stack" },
      op.label !== "read-only" && renderWriteWarning(op.label),
      !op.enabled && renderNotice("info", "This op is disabled, so the broker will refuse it.", "Enable it first."),
      renderSegmentedControl("Arguments as", ["Form", "JSON"], switchMode),
      container,
      result,
      h("footer", { class: "actions" }, renderButton("Run", runOp, { variant: "primary", type: "submit" })),
    ),
  );
  container.querySelector("input, textarea, select")?.focus();
}
