// Builds a form from an op's JSON Schema. It produces JSON text, so no number is rounded to a double.

import { h, escapeInvisible } from "../dom.js";
import { renderField } from "../ui.js";
import { isObject } from "./tool-components.js";
import { renderTextArea, renderTextInput } from "./tools-entry.js";

const NUMBER_PATTERNS = { integer: /^-?(0|[1-9]\d*)$/, number: /^-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?$/ };

// A control has `read()`, which returns JSON text or undefined, and `format(value)`, which returns the input's text.

function createEnumControl(values) {
  const options = values.map((value) =>
    h(
      "option",
      { value: JSON.stringify(value) },
      escapeInvisible(typeof value === "string" ? value : JSON.stringify(value)),
    ),
  );
  const input = h("select", h("option", { value: "" }, "(not set)"), options);
  return { input, format: JSON.stringify, read: () => input.value || undefined };
}

function createStringControl(required) {
  const input = renderTextArea("", { rows: 1, class: "auto-height" });
  return { input, format: String, read: () => (input.value || required ? JSON.stringify(input.value) : undefined) };
}

function createValidatedControl(input, validate) {
  function read() {
    const text = input.value.trim();
    if (text) validate(text);
    return text || undefined;
  }
  return { input, format: JSON.stringify, read };
}

/** Reduce `T | null`, the usual schema of an optional parameter, to T. */
function unwrapNullable(schema) {
  const variants = Array.isArray(schema.anyOf) ? schema.anyOf.filter((variant) => variant?.type !== "null") : [];
  const merged = variants.length === 1 ? { ...variants[0], ...schema } : schema;
  const types = [merged.type].flat().filter((type) => typeof type === "string" && type !== "null");
  return { ...merged, type: types.length === 1 ? types[0] : undefined };
}

function createControl({ type, enum: values }, required) {
  if (Array.isArray(values)) return createEnumControl(values);
  if (type === "boolean") return createEnumControl([true, false]);
  if (type === "string") return createStringControl(required);
  if (!Object.hasOwn(NUMBER_PATTERNS, type))
    return {
      ...createValidatedControl(renderTextArea("", { rows: 3, placeholder: "JSON" }), JSON.parse),
      isJson: true,
    };
  return createValidatedControl(renderTextInput(), (text) => {
    if (!NUMBER_PATTERNS[type].test(text))
      throw new Error(type === "integer" ? "type a whole number, such as 42." : "type a number, such as 1.5.");
  });
}

function createParameterField({ name, required, description }, rawSchema) {
  const schema = unwrapNullable(isObject(rawSchema) ? rawSchema : {});
  const { input, format, read, isJson } = createControl(schema, required);
  const kind = [schema.type, isJson && "as JSON", required ? "required" : "optional"].filter(Boolean).join(", ");
  input.ariaRequired = String(required);
  if (schema.default != null) input.value = format(schema.default);
  return {
    name,
    element: renderField(
      [h("code", escapeInvisible(name)), " ", h("small", escapeInvisible(kind))],
      input,
      escapeInvisible(description),
    ),
    read(strict) {
      try {
        const text = read();
        if (strict && required && text === undefined) throw new Error("this is required.");
        return text;
      } catch (error) {
        input.focus();
        throw new Error(`${name}: ${error.message}`);
      }
    },
    /** Set the control to `value`. Return whether the control can represent it. */
    write(value) {
      input.value = value === undefined ? "" : format(value);
      try {
        return value === undefined || read() === JSON.stringify(value);
      } catch {
        return false;
      }
    },
  };
}

export function createSchemaForm(op) {
  const fields = op.parameters.map((item) =>
    createParameterField(
      item,
      op.listed && !op.schema.properties ? { type: "string" } : op.schema.properties?.[item.name],
    ),
  );
  function read(strict) {
    const members = fields.map((item) => [item.name, item.read(strict)]).filter(([, text]) => text !== undefined);
    return members.length
      ? `{\n${members.map(([name, text]) => `  ${JSON.stringify(name)}: ${text}`).join(",\n")}\n}`
      : "{}";
  }
  function write(object) {
    const values = new Map(Object.entries(object));
    const unsupportedNames = fields.filter((item) => !item.write(values.get(item.name))).map((item) => item.name);
    unsupportedNames.push(...[...values.keys()].filter((name) => !fields.some((item) => item.name === name)));
    if (unsupportedNames.length)
      throw new Error(
        `The form can't hold ${unsupportedNames.join(", ")} as written. Run it as JSON, or take that out.`,
      );
  }
  const emptyState = h("p", { class: "muted" }, "This op takes no parameters.");
  return {
    read,
    write,
    element: h("div", { class: "stack" }, fields.length ? fields.map((item) => item.element) : emptyState),
  };
}
