// The dialogs that add a server and edit one.

import { callApi } from "../api.js";
import { setChildren, h, escapeInvisible, renderIfChanged } from "../dom.js";
import { renderButton, confirmAction, formatCount, openDialog, renderField, renderNotice, showToast } from "../ui.js";
import { reviveLargeNumber, showResult, renderSegmentedControl } from "./tool-components.js";
import { createEntryFields, renderTextArea, renderTextInput } from "./tools-entry.js";

const MAX_LISTED_OPS = 12;
const IMPORT_RESULT_VARIANTS = { added: "ok", skipped: "warn", failed: "bad" };
const EXAMPLE_CONFIG = '{"mcpServers": {"time": {"command": "uvx", "args": ["mcp-server-time"]}}}';

function createGranteeSelector(agents, granted = []) {
  const checkboxes = agents.map(({ name }) =>
    h("input", { type: "checkbox", value: name, checked: granted.includes(name) }),
  );
  return {
    element: h(
      "fieldset",
      { class: "settings" },
      h("legend", "Agents that may use it"),
      h(
        "div",
        { class: "actions" },
        checkboxes.map((checkbox) => h("label", { class: "check" }, checkbox, checkbox.value)),
      ),
    ),
    read: () => checkboxes.filter((checkbox) => checkbox.checked).map((checkbox) => checkbox.value),
  };
}

function describeSandboxAccess({ workspace, write, read, network }) {
  const files = [
    ...(workspace ? ["the calling agent's workspace"] : []),
    ...write,
    ...read.map((path) => `${path} (read-only)`),
  ];
  return [`Files in its sandbox: ${files.join(", ") || "none"}`, `Network: ${network.join(", ") || "none"}`];
}

/** Call `method`, and ask the owner to confirm the consequences that it returns. Resolve to null if declined. */
async function callWithConfirmation(method, body) {
  let accepted = [];
  for (;;) {
    const response = await callApi(method, { ...body, accepted });
    if (!response.needs_confirmation) return response;
    accepted = response.consequences;
    if (!(await confirmAction(`Loosen ${body.name}?`, `With this change: ${accepted.join("; ")}.`, "Continue")))
      return null;
  }
}

function formatReport({ enabled, disabled, notes, needs_login, access }) {
  const formatOpList = (title, ops) =>
    ops.length > 0 && `${title}: ${ops.slice(0, MAX_LISTED_OPS).join(", ")}${ops.length > MAX_LISTED_OPS ? ", …" : ""}`;
  const loginHint = needs_login && "It needs a login, which you start from its page once it is saved.";
  return [
    loginHint,
    formatOpList("Enabled", enabled),
    formatOpList("Off until you enable them", disabled),
    ...(access ? describeSandboxAccess(access) : []),
    ...notes,
  ]
    .filter(Boolean)
    .join("\n");
}

/** Render a form whose buttons validate it, run their action and show the result. Enter triggers the first button. */
function renderForm(children, actions) {
  const result = h("div", { class: "stack" });
  const createSubmitHandler = (action) => () => {
    if (!element.reportValidity()) return;
    setChildren(
      result,
      h("p", { class: "muted", role: "status" }, "Starting the server. A first download can take a while."),
    );
    return showResult(result, action);
  };
  const buttons = Object.entries(actions).map(([label, action], index, entries) =>
    renderButton(label, createSubmitHandler(action), {
      type: "submit",
      variant: index === entries.length - 1 ? "primary" : "",
    }),
  );
  const element = h("form", { class: "stack" }, children, result, h("footer", { class: "actions" }, buttons));
  return element;
}

function renderEntryForm({ name = "", entry, asks: secretPrompts, replace = false }, grants, onSaved) {
  const [nameInput, fields, initialGrantees] = [
    renderTextInput(name, { required: true, readonly: replace }),
    createEntryFields(entry, secretPrompts),
    grants.read().join(),
  ];
  const buildRequest = () => ({ name: nameInput.value.trim(), entry: fields.read() });
  async function testEntry() {
    const report = await callWithConfirmation("test_entry", buildRequest());
    if (!report) return renderNotice("info", "The server was not started.");
    const opCountText = report.needs_login
      ? ""
      : ` It offers ${formatCount(report.enabled.length + report.disabled.length, "op")}.`;
    return renderNotice("ok", `The server answered.${opCountText} Nothing is saved yet.`, formatReport(report));
  }
  async function saveEntry() {
    const grant = replace && grants.read().join() === initialGrantees ? null : grants.read();
    const report = await callWithConfirmation("add", { ...buildRequest(), grant, replace, complete: replace });
    if (!report) return renderNotice("info", "Nothing was saved.");
    onSaved(report);
  }
  return renderForm([renderField("Name", nameInput), fields.element, grants.element], {
    "Test connection": testEntry,
    Save: saveEntry,
  });
}

function renderImportForm(grants) {
  const [configInput, promptContainer] = [
    renderTextArea("", { rows: 9, required: true, placeholder: EXAMPLE_CONFIG }),
    h("div", { class: "stack" }),
  ];
  async function importServers() {
    const { questions: prompts } = await callApi("import_questions", { text: configInput.value });
    const renderPrompt = ({ id, about: description }) =>
      renderField(escapeInvisible(description), renderTextInput("", { type: "password", "data-input": id }));
    const inputs = [
      ...renderIfChanged(promptContainer, prompts, () => prompts.map(renderPrompt)).querySelectorAll("input"),
    ];
    if (inputs.some((input) => !input.value))
      return renderNotice("info", "This config asks for values.", "Fill them in, then import again.");
    const inputValues = Object.fromEntries(inputs.map((input) => [input.dataset.input, input.value]));
    const { servers } = await callApi("import_tools", {
      text: configInput.value,
      grant: grants.read(),
      inputs: inputValues,
    });
    return servers.map((result) =>
      renderNotice(
        IMPORT_RESULT_VARIANTS[result.fate],
        `${result.name}: ${result.fate}`,
        result.cause ?? formatReport(result),
      ),
    );
  }
  const hint = "From Claude, Cursor, VS Code or Codex. Each server is tested, and saved only if it answers.";
  return renderForm([renderField("Config", configInput, hint), promptContainer, grants.element], {
    "Test and import": importServers,
  });
}

function renderCatalog(servers, renderServerForm) {
  const container = h("div", { class: "stack" });
  const renderOption = (server) =>
    h(
      "label",
      { class: "catalog-entry" },
      h("input", { type: "radio", name: "known", onchange: () => setChildren(container, renderServerForm(server)) }),
      h("span", h("strong", server.name), h("small", server.about)),
    );
  return h(
    "div",
    { class: "stack" },
    h("div", { class: "catalog", role: "radiogroup", "aria-label": "Server" }, servers.map(renderOption)),
    container,
  );
}

export async function openAddDialog() {
  const [{ servers }, { agents }] = await Promise.all([callApi("known_servers"), callApi("status")]);
  function onSaved(report) {
    showToast(
      [`Added ${report.name}.`, ...(report.access ? describeSandboxAccess(report.access) : []), ...report.notes].join(
        "\n",
      ),
    );
    if (!element.open) return;
    element.close();
    location.hash = `#/tool/${encodeURIComponent(report.name)}`;
  }
  const renderServerForm = (server) => renderEntryForm(server, createGranteeSelector(agents), onSaved);
  const views = {
    Command: renderServerForm({ entry: { command: [] } }),
    URL: renderServerForm({ entry: { url: "" } }),
    Catalogue: renderCatalog(servers, renderServerForm),
    "Paste JSON": renderImportForm(createGranteeSelector(agents)),
  };
  const container = h("div", views.Command);
  const element = openDialog(
    "Add a server",
    renderSegmentedControl("Add by", Object.keys(views), (name) => setChildren(container, views[name])),
    container,
  );
  container.querySelector("input").focus();
}

export async function openEditDialog(tool, refresh) {
  const [{ entry, grant }, { agents }] = await Promise.all([
    callApi("entry", { tool }, { reviver: reviveLargeNumber }),
    callApi("status"),
  ]);
  function onSaved(report) {
    element.close();
    showToast([`Saved ${tool}.`, ...report.notes].join("\n"));
    refresh();
  }
  const element = openDialog(
    `Edit ${tool}`,
    renderEntryForm({ name: tool, entry, replace: true }, createGranteeSelector(agents, grant), onSaved),
  );
}
