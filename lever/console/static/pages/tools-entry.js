// Form fields for a server's entry, in the format of the admin method `add`.

import { h } from "../dom.js";
import { renderIcon } from "../icons.js";
import { renderButton, renderField } from "../ui.js";
import { parseObject } from "./tool-components.js";

const MASKED_VALUE = "****";
const COMMAND_ARGUMENT = /(?:[^\s'"]|'[^']*'|"[^"]*")+/g;
const CODE_INPUT_ATTRIBUTES = { class: "mono", autocomplete: "off", autocapitalize: "off", spellcheck: "false" };

export const renderTextInput = (value = "", props = {}) => h("input", { ...CODE_INPUT_ATTRIBUTES, value, ...props });
export const renderTextArea = (value = "", props = {}) => h("textarea", { ...CODE_INPUT_ATTRIBUTES, value, ...props });

const quoteArgument = (argument) => (/^[^\s'"]+$/.test(argument) ? argument : `'${argument.replaceAll("'", `'"'"'`)}'`);
export const joinCommand = (commandArguments) => commandArguments.map(quoteArgument).join(" ");

function splitCommand(line) {
  if (line.replace(COMMAND_ARGUMENT, "").trim()) throw new Error("The command has a quote that is not closed.");
  return (line.match(COMMAND_ARGUMENT) ?? []).map((argument) => argument.replace(/'([^']*)'|"([^"]*)"/g, "$1$2"));
}

/** Create an editor of name-value rows. The broker moves a value marked as secret to the secret store. */
function createKeyValueEditor(title, noun, initialValues = {}, secretPrompts = {}) {
  const rows = new Map();
  const list = h("div", { class: "stack" });

  function addRow(key = "", setting = "") {
    const isPrompted = typeof setting === "object";
    const name = renderTextInput(key, { "aria-label": `${noun} name`, placeholder: "Name" });
    const value = renderTextInput(isPrompted ? "" : setting, {
      "aria-label": `${noun} value`,
      placeholder: secretPrompts[key] ?? "Value",
      required: isPrompted,
    });
    const updateMasking = () => (value.type = secretCheckbox.checked ? "password" : "text");
    const secretCheckbox = h("input", {
      type: "checkbox",
      checked: isPrompted || setting === MASKED_VALUE,
      onchange: updateMasking,
    });
    const initialText = value.value;
    const removeButton = renderButton(renderIcon("close"), () => (rows.delete(row), row.remove(), addButton.focus()), {
      variant: "quiet",
      "aria-label": `Remove ${noun.toLowerCase()}`,
    });
    const row = h(
      "div",
      { class: "setting" },
      name,
      value,
      h("label", { class: "check" }, secretCheckbox, "Secret"),
      removeButton,
    );
    rows.set(row, () => {
      const text = !isPrompted && value.value === initialText ? setting : value.value;
      return [
        name.value.trim(),
        secretCheckbox.checked && text !== MASKED_VALUE ? { ...(isPrompted && setting), value: text } : text,
      ];
    });
    updateMasking();
    list.append(row);
    return name;
  }

  function read() {
    const pairs = [...rows.values()].map((readPair) => readPair()).filter(([name, value]) => name || value);
    if (pairs.some(([name]) => !name)) throw new Error(`Each ${noun.toLowerCase()} needs a name.`);
    if (new Map(pairs).size < pairs.length) throw new Error(`Two of the ${title.toLowerCase()} have the same name.`);
    return pairs.length ? Object.fromEntries(pairs) : undefined;
  }

  const addButton = renderButton([renderIcon("plus"), `Add a ${noun.toLowerCase()}`], () => addRow().focus());
  for (const [key, setting] of Object.entries(initialValues)) addRow(key, setting);
  return { element: h("fieldset", { class: "settings" }, h("legend", title), list, addButton), read };
}

/** Create a field with one list item per line. If unedited, `read` returns `items`, which may be undefined. */
function createListField(label, items, hint) {
  const input = renderTextArea((items ?? []).join("\n"), { rows: 2, class: "mono auto-height" });
  const initialText = input.value;
  const readLines = () =>
    input.value
      .split("\n")
      .map((line) => line.trim())
      .filter(Boolean);
  return { element: renderField(label, input, hint), read: () => (input.value === initialText ? items : readLines()) };
}

/** Create the fields for `sandbox` and `egress`. Sandbox keys that have no field are preserved. */
function createSandboxFields({ sandbox, egress }) {
  const { workspace, read, write, ...otherKeys } = typeof sandbox === "object" ? sandbox : {};
  const modes = {
    default: "Chosen by lever",
    workspace: "The calling agent's workspace",
    internet: "The internet, and no workspace",
    none: "No sandbox: it runs as you",
  };
  const initialMode = sandbox === false ? "none" : ({ true: "workspace", false: "internet" }[workspace] ?? "default");
  const mode = h(
    "select",
    { onchange: () => (lists.hidden = mode.value === "none") },
    Object.entries(modes).map(([value, label]) => h("option", { value, selected: value === initialMode }, label)),
  );
  const hosts = createListField(
    "Allowed hosts",
    egress,
    "HOST or HOST:PORT, one on each line. * is every public address.",
  );
  const readable = createListField("Readable paths", read, "One on each line.");
  const writable = createListField("Writable paths", write, "One on each line.");
  const lists = h(
    "details",
    { hidden: initialMode === "none" },
    h("summary", "Hosts and paths"),
    h("div", { class: "stack" }, hosts.element, readable.element, writable.element),
  );
  function readKeys() {
    if (mode.value === "none") return { sandbox: false };
    const keys = {
      ...otherKeys,
      workspace: { workspace: true, internet: false }[mode.value],
      read: readable.read(),
      write: writable.read(),
    };
    const hasKeys = Object.values(keys).some((value) => value !== undefined);
    return { sandbox: hasKeys ? keys : sandbox === true || undefined, egress: hosts.read() };
  }
  return { elements: [renderField("Sandbox access", mode), lists], read: readKeys };
}

function createCommandFields(entry, secretPrompts) {
  const commandInput = renderTextInput(joinCommand(entry.command), {
    required: true,
    placeholder: "npx -y @modelcontextprotocol/server-memory",
  });
  const [initialText, cwd] = [commandInput.value, renderTextInput(entry.cwd)];
  const env = createKeyValueEditor("Environment variables", "Variable", entry.env, secretPrompts);
  const sandbox = createSandboxFields(entry);
  return {
    elements: [
      renderField("Command", commandInput, "No shell is involved. Put quotes round an argument that has spaces."),
      renderField("Working folder", cwd, "The instance's folder, if left empty."),
      env.element,
      ...sandbox.elements,
    ],
    read: () => ({
      command: commandInput.value === initialText ? entry.command : splitCommand(commandInput.value),
      cwd: cwd.value.trim() || undefined,
      env: env.read(),
      ...sandbox.read(),
    }),
  };
}

function createUrlFields(entry, secretPrompts) {
  const url = renderTextInput(entry.url, { required: true, placeholder: "https://example.com/mcp" });
  const headers = createKeyValueEditor("Headers", "Header", entry.headers, secretPrompts);
  return {
    elements: [
      renderField("Server URL", url, "If it wants a login, save it and then log in from its page."),
      headers.element,
    ],
    read: () => ({ url: url.value.trim(), headers: headers.read() }),
  };
}

/** Create the fields for `entry`. Keys that have no dedicated field are edited as JSON. */
export function createEntryFields(entry, secretPrompts) {
  const transportFields = entry.command
    ? createCommandFields(entry, secretPrompts)
    : entry.url != null
      ? createUrlFields(entry, secretPrompts)
      : null;
  const keysWithFields = [
    "name",
    ...(entry.command ? ["command", "cwd", "env", "sandbox", "egress"] : transportFields ? ["url", "headers"] : []),
  ];
  const otherKeys = Object.fromEntries(Object.entries(entry).filter(([key]) => !keysWithFields.includes(key)));
  const otherKeysInput = renderTextArea(JSON.stringify(otherKeys, null, 2), { rows: 5 });
  const advancedSection = h(
    "details",
    { open: !transportFields },
    h("summary", "More settings"),
    renderField(
      "Other keys, as JSON",
      otherKeysInput,
      "Any key of a tool in lever.yaml, such as timeout or transport.",
    ),
  );
  return {
    element: h("div", { class: "stack" }, transportFields?.elements, advancedSection),
    read: () => ({
      ...parseObject(otherKeysInput.value, "The other keys"),
      ...JSON.parse(JSON.stringify(transportFields?.read() ?? {})),
    }),
  };
}
