// A list of an entity's messages: those in its mailbox, its timers, or those that have failed.

/** @import { Child } from "../common/dom.js" */
import { causeText, textBlock, valueBlock } from "../common/blocks.js";
import { messageNote } from "../common/descriptions.js";
import { el, note, render, setText } from "../common/dom.js";
import { count, number } from "../common/format.js";

/**
 * As in `GET /entities/NAME/KEY/pending`.
 * @typedef {Record<string, any>} Message
 */

export class MessageList {
  /**
   * By id.
   * @type {Map<string, { row: HTMLElement, text: HTMLElement }>}
   */
  rows = new Map();
  list = el("ul", "messages");
  size = el("span", "muted");

  /** @param {string} title @param {(message: Message) => Child[]} controls */
  constructor(title, controls) {
    this.controls = controls;
    this.element = el(
      "section",
      { className: "panel", ariaLabel: title },
      el("h2", {}, title, " ", this.size),
      this.list,
    );
  }

  /**
   * While the pointer or the focus is in the list, a message that has gone keeps its place.
   * @param {Message[]} messages
   * @param {boolean} more
   */
  update(messages, more) {
    const { list, rows } = this;
    const isHeld = list.matches(":hover, :focus-within");
    const ids = new Set(messages.map(({ id }) => id));
    for (const [id, { row }] of rows) {
      row.inert = !ids.has(id);
      if (ids.has(id) || isHeld) continue;
      row.remove();
      rows.delete(id);
    }
    for (const [index, message] of messages.entries()) {
      const known = rows.get(message.id);
      const text = known?.text ?? el("div", "stack");
      const row = known?.row ?? el("li", {}, text, el("div", "buttons", ...this.controls(message)));
      rows.set(message.id, { row, text });
      if (!isHeld && list.children[index] !== row) list.insertBefore(row, list.children[index]);
      else if (!known) list.append(row);
      const { data, due, error, failures } = message;
      render(text, JSON.stringify(message), () => [
        textBlock(data, "", 600),
        error && el("div", "cause failed", valueBlock(causeText(error), 600)),
        messageNote(message, error || !due ? null : due),
        message.cron && note(`Next at ${new Date(due * 1000).toLocaleString()}`),
        failures > 1 && note(`It has failed ${count(failures, "time")}`),
      ]);
    }
    setText(
      this.size,
      more ? `the first ${number(messages.length)}` : messages.length ? number(messages.length) : "none",
    );
  }
}
