// A card for something that waits for a person: all that is needed to decide, and under that the controls or the
// decision.

/** @import { Child } from "../common/dom.js" */
/** @import { LogEvent, Request } from "../common/types.js" */
import { argumentList, contentField, field, titled, valueBlock } from "../common/blocks.js";
import { decisionText } from "../common/descriptions.js";
import { badge, el, fill, note } from "../common/dom.js";
import { jsonText, timeText, visible, withDots } from "../common/format.js";

/** @param {Request} request @returns {Child[]} */
function headline({ kind, tool, agent }) {
  if (kind === "message") return [el("b", {}, agent), " waits for a message"];
  return [el("b", {}, tool), kind === "tool" ? " waits for the front end to run it" : " needs approval"];
}

/** @param {Request} request @returns {Child[]} */
export function context(request) {
  const { kind, agent, branch, since, until, input, said, tool, args, bound } = request;
  return [
    el("h3", {}, ...headline(request)),
    note(
      withDots(
        kind !== "message" && `Called by ${agent}`,
        branch,
        timeText(since),
        until && `until ${timeText(until)}`,
      ),
    ),
    input != null &&
      titled(request.input_is_cut ? "The start of the run's input" : "The run's input", valueBlock(input, 600)),
    said != null && titled(`${agent} said`, valueBlock(said, 4000)),
    tool && titled("Arguments", argumentList(args, bound)),
  ];
}

export class Card {
  body = el("div", "context");
  footer = el("div", "decision");
  isOpen = true;

  /** @param {Request} request @param {Child} [origin] */
  constructor(request, origin) {
    this.request = request;
    const className = `card ${request.kind === "message" ? "message" : "approval"}`;
    this.element = el(
      "section",
      { className, tabIndex: -1 },
      origin,
      fill(this.body, ...context(request)),
      this.footer,
    );
  }

  /**
   * The card keeps its height, so that no other card's Approve comes under a pointer that was on this one's.
   * @param {Child[]} verdict
   */
  close(...verdict) {
    const { element, footer } = this;
    if (element.contains(document.activeElement)) element.focus({ preventScroll: true });
    if (footer.offsetHeight) footer.style.height = `${footer.getBoundingClientRect().height}px`;
    element.classList.add("closed");
    this.isOpen = false;
    fill(footer, ...verdict);
  }

  /** @param {LogEvent | undefined} event What ended the wait. */
  settle(event) {
    if (event?.kind !== "approval_decided") return this.close(el("p", "muted", "It no longer waits."));
    const verdict = badge(event.approved ? "completed" : "denied", decisionText(event));
    this.close(
      el("p", {}, verdict, " ", event.reason),
      event.args && field("Ran with", visible(jsonText(event.args))),
      event.result && contentField("Result", event.result),
    );
  }
}
