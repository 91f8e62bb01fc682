// What the page asks and tells. All of it lies over the page, so that nothing moves under the pointer.

/** @import { Child } from "./dom.js" */
import { explain } from "./api.js";
import { button, byId, el, fill } from "./dom.js";

const NOTICE_MS = 10000;
let noticeTimer = 0;

/**
 * A notice goes at the next command or view, with its button, or by itself while nobody is on it.
 * @param {string} text
 */
export function notify(text = "") {
  const notice = byId("refusal");
  clearInterval(noticeTimer);
  fill(
    notice,
    el("span", {}, text),
    button("Dismiss", () => notify()),
  ).hidden = !text;
  if (text) noticeTimer = setInterval(() => notice.matches(":hover, :focus-within") || notify(), NOTICE_MS);
}

/**
 * Runs a control's command, once at a time, and says why if it fails. The control keeps the focus, as a disabled one
 * would not.
 * @param {EventTarget | null} target @param {string} verb @param {() => Promise<unknown>} command
 */
export async function act(target, verb, command) {
  const control = /** @type {HTMLElement} */ (target);
  if (control.ariaDisabled) return;
  control.ariaDisabled = "true";
  notify();
  try {
    await command();
  } catch (error) {
    notify(`Could not ${verb}: ${explain(error)}`);
  } finally {
    control.ariaDisabled = null;
  }
}

/**
 * Whether the reader agreed.
 * @param {string} question
 * @param {Child[]} content
 * @param {string} yes
 * @returns {Promise<boolean>}
 */
export function ask(question, content, yes, className = "danger") {
  const dialog = el("dialog", { ariaLabel: question });
  return new Promise((resolve) => {
    /** @param {Event} event */
    const onsubmit = (event) => {
      event.preventDefault();
      dialog.close("yes");
    };
    const buttons = el(
      "div",
      "buttons",
      button("Back", () => dialog.close()),
      el("button", className, yes),
    );
    const form = el("form", { onsubmit }, el("h2", {}, question), ...content, buttons);
    dialog.append(form);
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
    document.body.append(dialog);
    dialog.showModal();
  });
}
