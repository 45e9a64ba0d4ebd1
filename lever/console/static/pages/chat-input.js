// The chat message input, with autocompletion of `@tool` and `@tool.op`.

import { setChildren, h, escapeInvisible } from "../dom.js";
import { renderSecondaryText, renderMonospace } from "./common.js";

const MAX_SUGGESTIONS = 50;
const MENTION_PREFIX = /(?:^|\s)@([^\s@]*)$/;
const IME_KEY_CODE = 229; // Safari ends a composition before the keydown of its Enter

export class MessageInput {
  #list = h("div", {
    id: "mentions",
    class: "mentions",
    role: "listbox",
    "aria-label": "Tools and ops",
    tabindex: -1,
    hidden: true,
  });
  #input = h("textarea", {
    rows: 1,
    "aria-label": "Message",
    "aria-autocomplete": "list",
    "aria-controls": "mentions",
    enterkeyhint: "send",
  });
  node = h("div", { class: "chat-input" }, this.#list, this.#input);
  #mentionOptions = [];
  #suggestions = [];
  #selectedIndex = 0;
  #onSubmit;

  constructor(placeholder, onSubmit) {
    this.#onSubmit = onSubmit;
    this.#input.placeholder = placeholder;
    this.#input.addEventListener("keydown", (event) => this.#handleKeydown(event));
    this.#input.addEventListener("input", () => this.#updateSuggestions());
    this.#input.addEventListener("click", () => this.#updateSuggestions());
    this.#input.addEventListener(
      "keyup",
      ({ key }) => /^(ArrowLeft|ArrowRight|Home|End)$/.test(key) && this.#updateSuggestions(),
    );
    this.#input.addEventListener("blur", () => this.#closeSuggestions());
    this.#list.addEventListener("mousedown", (event) => event.preventDefault()); // keeps the focus in the textarea
  }

  get text() {
    return this.#input.value;
  }

  set text(text) {
    this.#input.value = text;
    this.#updateSuggestions();
  }

  get mentions() {
    const words = new Set(this.text.split(/\s+/).map((word) => word.replace(/[.,;:!?)]{1,3}$/, "")));
    return this.#mentionOptions.map(({ name }) => name).filter((name) => words.has(`@${name}`));
  }

  focus() {
    this.#input.focus({ preventScroll: true });
  }

  setTools(tools) {
    this.#mentionOptions = tools.flatMap(({ name, ops }) => [
      { name, description: "The whole tool" },
      ...ops.map((op) => ({ name: `${name}.${op.name}`, description: op.description })),
    ]);
    if (!this.#list.hidden) this.#updateSuggestions();
  }

  /** Insert `text` at the caret, separated from adjacent text by spaces. */
  insertText(text) {
    const { selectionEnd: caretIndex, value } = this.#input;
    const getSeparator = (character) => (character?.trim() ? " " : "");
    this.#input.setRangeText(
      getSeparator(value[caretIndex - 1]) + text + getSeparator(value[caretIndex]),
      caretIndex,
      caretIndex,
      "end",
    );
    this.focus();
    this.#updateSuggestions();
  }

  #getMentionPrefix() {
    return MENTION_PREFIX.exec(this.text.slice(0, this.#input.selectionStart))?.[1];
  }

  #updateSuggestions() {
    this.node.style.height = `${this.node.offsetHeight}px`; // so that measuring does not scroll the conversation
    this.#input.style.height = "auto";
    this.#input.style.height = `${this.#input.scrollHeight + 2}px`;
    this.node.style.height = "";
    const prefix = this.#getMentionPrefix()?.toLowerCase();
    if (prefix === undefined || document.activeElement !== this.#input) return this.#closeSuggestions();
    this.#suggestions = this.#mentionOptions
      .filter(({ name }) => name.toLowerCase().includes(prefix))
      .slice(0, MAX_SUGGESTIONS);
    const renderOption = ({ name, description }, index) =>
      h(
        "div",
        { id: `mention-${index}`, role: "option", onclick: () => this.#acceptSuggestion(index) },
        renderMonospace(name),
        renderSecondaryText(escapeInvisible(description)),
      );
    setChildren(
      this.#list,
      this.#suggestions.length
        ? this.#suggestions.map(renderOption)
        : renderSecondaryText("None of this agent's tools or ops matches."),
    );
    this.#list.hidden = false;
    this.#selectSuggestion(0);
  }

  #closeSuggestions() {
    this.#list.hidden = true;
    this.#suggestions = [];
    this.#selectSuggestion(0);
  }

  #selectSuggestion(index) {
    if (!this.#suggestions.length) return this.#input.removeAttribute("aria-activedescendant");
    this.#selectedIndex = (index + this.#suggestions.length) % this.#suggestions.length;
    [...this.#list.children].forEach((option, optionIndex) =>
      option.setAttribute("aria-selected", optionIndex === this.#selectedIndex),
    );
    this.#input.setAttribute("aria-activedescendant", `mention-${this.#selectedIndex}`);
    this.#list.children[this.#selectedIndex].scrollIntoView({ block: "nearest" });
  }

  #acceptSuggestion(index) {
    const [end, prefix] = [this.#input.selectionStart, this.#getMentionPrefix()];
    if (prefix !== undefined)
      this.#input.setRangeText(`${this.#suggestions[index].name} `, end - prefix.length, end, "end");
    this.#updateSuggestions();
  }

  #handleKeydown(event) {
    if (event.isComposing || event.keyCode === IME_KEY_CODE || event.shiftKey) return;
    const acceptSelected = () => this.#acceptSuggestion(this.#selectedIndex);
    const suggestionHandlers = {
      ArrowDown: () => this.#selectSuggestion(this.#selectedIndex + 1),
      ArrowUp: () => this.#selectSuggestion(this.#selectedIndex - 1),
      Enter: acceptSelected,
      Tab: acceptSelected,
    };
    const handler = {
      Escape: () => this.#closeSuggestions(),
      Enter: this.#onSubmit,
      ...(this.#suggestions.length ? suggestionHandlers : {}),
    }[event.key];
    if (!handler) return;
    event.preventDefault();
    handler();
  }
}
