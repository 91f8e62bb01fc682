// The controls of a card for a call: approve it, edit it or deny it, or give the result of a front end's tool.

/** @import { Card } from "./card.js" */
import { explain, post, Refusal, sessionPath } from "../common/api.js";
import { notify } from "../common/dialogs.js";
import { button, el, fill, setNotice } from "../common/dom.js";
import { Draft } from "../common/draft.js";
import { jsonText, visible } from "../common/format.js";
import { keepsDigits, parseTyped } from "../common/json.js";
import { personsName } from "../common/person.js";
import { watchAim } from "../common/pointer.js";

/** @param {string} text */
function editedArguments(text) {
  let args;
  try {
    args = parseTyped(text);
  } catch (error) {
    throw new Refusal(`the arguments are not JSON: ${/** @type {Error} */ (error).message}`);
  }
  if (!text.trim().startsWith("{")) throw new Refusal("the arguments must be a JSON object");
  return args;
}

/** @param {Card} card @param {(seq: number) => unknown} [onDecided] It gets the seq of the decision. */
export function addControls(card, onDecided) {
  const { session, run, id, kind, args } = card.request;
  const problem = el("p", { className: "problem", role: "alert", hidden: true });
  const reason = el("input", { placeholder: "Reason to deny", ariaLabel: "Reason to deny" });
  const editor = el("textarea", { ariaLabel: "Edited arguments", className: "code", hidden: true, spellcheck: false });
  let isBusy = false;

  /** @param {string} text */
  function refuse(text) {
    if (!card.isOpen) return notify(text);
    setNotice(problem, text);
    problem.scrollIntoView({ block: "nearest" });
  }

  /** @param {string} action @param {object} fields */
  async function send(action, fields) {
    const by = await personsName();
    if (by === "") throw new Refusal("the log needs your name");
    const { seq } = await post(sessionPath(session, action), { id, run, by, ...fields });
    await onDecided?.(seq);
  }

  /** @param {string} action @param {() => object} fields */
  async function decide(action, fields) {
    if (isBusy) return;
    isBusy = true;
    notify();
    try {
      await send(action, fields());
    } catch (error) {
      refuse(`Could not ${action}: ${explain(error)}`);
    } finally {
      isBusy = false;
    }
  }

  const deny = () => decide("deny", () => ({ reason: reason.value.trim() || null }));
  reason.onkeydown = (event) => {
    if (event.key === "Enter" && !event.isComposing && reason.value.trim()) deny();
  };
  const denial = el("span", "denial", reason, button("Deny", deny, "danger"));
  card.footer.oninput = () => setNotice(problem, "");
  if (kind === "tool") {
    const result = new Draft("Result", [el("button", {}, "Answer for it")], (value) =>
      send("answer", { result: value }),
    );
    fill(card.footer, result.element, el("div", "buttons", denial), problem);
    return;
  }
  const changes = () => (editor.hidden ? {} : { args: editedArguments(editor.value) });
  /** @param {MouseEvent} click */
  function onApprove(click) {
    if (isAimed(click)) decide("approve", changes);
    else refuse("Not approved: this call has just come under the pointer. Read it, and press again.");
  }
  const approve = button("Approve", onApprove, "primary");
  const isAimed = watchAim(approve);
  const edit = button("Edit", () => {
    editor.hidden = !editor.hidden;
    editor.value = visible(jsonText(args));
    [approve.textContent, edit.textContent] = editor.hidden ? ["Approve", "Edit"] : ["Approve edited", "Undo"];
    setNotice(problem, "");
    editor.focus();
  });
  fill(card.footer, editor, el("div", "buttons", approve, keepsDigits && edit, denial), problem);
}
