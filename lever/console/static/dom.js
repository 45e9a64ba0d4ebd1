// Builds DOM nodes. Strings become only text nodes or attribute values, so tool output is never parsed as markup.

const PROPERTIES = new Set(["value", "checked"]);
const INVISIBLE_CHARACTER = /(?![\n\t])[\p{C}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}]/gu;
const FOCUSABLE_SELECTOR = "a, button, input, select, textarea, summary, [tabindex]";

const flattenChildren = (children) =>
  children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");

function populateElement(element, parts) {
  const props = parts[0]?.constructor === Object ? parts.shift() : {};
  for (const child of flattenChildren(parts)) element.append(child);
  for (const [name, value] of Object.entries(props)) {
    if (value == null) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (PROPERTIES.has(name)) element[name] = value;
    else if (name.startsWith("aria-")) element.setAttribute(name, value);
    else if (value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  return element;
}

/** h(tag, props?, ...children) */
export const h = (tag, ...parts) => populateElement(document.createElement(tag), parts);
export const svg = (tag, ...parts) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), parts);

/** Return `text` with control and invisible characters replaced by Unicode escapes. */
export function escapeInvisible(text) {
  const escapeCharacter = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  return String(text ?? "")
    .replaceAll("\r\n", "\n")
    .replace(INVISIBLE_CHARACTER, escapeCharacter);
}

/** Call `mutate`. If it removes the focused control from `parent`, focus the control that replaces it. */
function preserveFocus(parent, mutate) {
  const focused = document.activeElement;
  if (focused === parent || !parent.contains(focused)) return mutate();
  const getRowKey = (element) => element.closest("[data-key]")?.dataset.key;
  const getAccessibleName = (element) => element.getAttribute("aria-label") ?? element.textContent;
  const listRowControls = (key) =>
    [...parent.querySelectorAll(FOCUSABLE_SELECTOR)].filter((control) => getRowKey(control) === key);
  const key = getRowKey(focused);
  const focusedIndex = listRowControls(key).indexOf(focused);
  mutate();
  if (document.activeElement === focused) return;
  const controls = listRowControls(key);
  const replacement = [controls[focusedIndex], ...controls].find(
    (control) => control?.tagName === focused.tagName && getAccessibleName(control) === getAccessibleName(focused),
  );
  (focused.isConnected ? focused : (replacement ?? (key && controls[focusedIndex])))?.focus({ preventScroll: true });
}

/** Set the children of `parent`, preserving the focus and nodes that are already in position. */
export function setChildren(parent, ...children) {
  const desiredNodes = flattenChildren(children).map((child) => (child instanceof Node ? child : new Text(child)));
  preserveFocus(parent, () => {
    const retainedNodes = new Set(desiredNodes);
    for (const child of [...parent.childNodes]) if (!retainedNodes.has(child)) child.remove();
    let next = parent.firstChild;
    for (const child of desiredNodes) {
      if (child === next) next = next.nextSibling;
      else parent.insertBefore(child, next);
    }
  });
  return parent;
}

const renderedData = new WeakMap();

/** Set the children of `parent` to `render()`, unless `data` is unchanged since the last call. */
export function renderIfChanged(parent, data, render) {
  const serialized = JSON.stringify(data);
  if (renderedData.get(parent) !== serialized) setChildren(parent, render());
  renderedData.set(parent, serialized);
  return parent;
}
