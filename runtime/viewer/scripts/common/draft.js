// A box for a value, as text or as JSON, with its buttons. Only sending it ever changes what has been typed.

/** @import { Child } from "./dom.js" */
import { explain, randomId } from "./api.js";
import { notify } from "./dialogs.js";
import { el, setNotice } from "./dom.js";
import { parseTyped } from "./json.js";

/**
 * `action` is the value of the button.
 * @typedef {(value: unknown, key: string, action: string) => Promise<unknown>} Send
 */

/**
 * Whether a schema needs JSON.
 * @param {any} schema
 */
export const needsJson = (schema) =>
  Boolean(schema && Object.keys(schema).length) &&
  ![schema, ...(schema.anyOf ?? [])].some((each) => each.type === "string");

export class Draft {
  isJson = el("input", { type: "checkbox" });
  problem = el("p", { className: "problem", role: "alert", hidden: true });
  /** Sending the same again after a lost answer repeats the key, so the value arrives once. */
  unsent = { text: "", key: "" };
  mayBeEmpty = false;
  #isJsonChosen = false;

  /**
   * @param {string} label
   * @param {HTMLButtonElement[]} buttons Enter presses the first.
   * @param {Send} send
   * @param {Child[]} controls
   */
  constructor(label, buttons, send, ...controls) {
    this.send = send;
    this.text = el("textarea", { ariaLabel: label, placeholder: label, rows: 2, spellcheck: false });
    const row = el("div", "buttons", ...controls, el("label", "check", this.isJson, "JSON"), ...buttons);
    this.element = el("form", "draft", this.text, this.problem, row);
    this.element.oninput = () => setNotice(this.problem, "");
    this.isJson.onchange = () => {
      this.#isJsonChosen = true;
    };
    this.element.onsubmit = (event) => {
      event.preventDefault();
      const pressed = /** @type {HTMLButtonElement} */ (event.submitter ?? buttons[0]);
      if (!pressed.ariaDisabled) this.submit(pressed.value);
    };
    this.text.onkeydown = (event) => {
      const sends = event.ctrlKey || event.metaKey || !(event.shiftKey || this.isJson.checked);
      if (event.key !== "Enter" || event.isComposing || !sends) return;
      event.preventDefault();
      this.element.requestSubmit();
    };
  }

  get isEmpty() {
    return !this.text.value.trim();
  }

  /**
   * Sets the JSON box, unless the reader has set it or begun to type.
   * @param {boolean} isJson
   */
  expect(isJson) {
    if (!this.#isJsonChosen && this.isEmpty) this.isJson.checked = isJson;
  }

  /**
   * The box is emptied at once, for the next value. It gets this one back if that is refused.
   * @param {string} action
   */
  async submit(action) {
    const text = this.text.value;
    if (this.isEmpty && !this.mayBeEmpty) return this.text.focus();
    let value;
    try {
      value = this.isEmpty ? null : this.isJson.checked ? parseTyped(text) : text;
    } catch (error) {
      return setNotice(this.problem, `This is not JSON: ${/** @type {Error} */ (error).message}`);
    }
    const key = (this.unsent.text === action + text && this.unsent.key) || randomId();
    [this.text.value, this.unsent] = ["", { text: "", key: "" }];
    notify();
    setNotice(this.problem, "");
    try {
      await this.send(value, key, action);
    } catch (error) {
      this.unsent = { text: action + text, key };
      this.text.value = [text, this.text.value].filter(Boolean).join("\n");
      setNotice(this.problem, `Could not send: ${explain(error)}`);
    }
  }
}
