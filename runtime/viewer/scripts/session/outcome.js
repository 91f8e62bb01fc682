// What came of a run: its output or the cause of its stop, its failed items, and the way to its slowest branches.

/** @import { Child } from "../common/dom.js" */
/** @import { FailedItem } from "./failures.js" */
/** @import { Lane, Run } from "../timeline/lane.js" */
import { causeText, textBlock, titled, valueBlock } from "../common/blocks.js";
import { badge, button, el, note } from "../common/dom.js";
import { duration, number, usageText, withDots } from "../common/format.js";
import { failedItems, statusOf } from "./failures.js";

/**
 * @typedef {object} Links
 * @property {(lane: Lane) => void} reveal
 * @property {(run: Run, order: string) => void} rank
 * @property {(run: Run) => Child} [retry] A saved page has none.
 */

const FIRST_ITEMS = 5;
const MORE_ITEMS = 100;

/** @param {Run} run @param {Links} links @returns {Child[]} */
export function outcome(run, links) {
  const { stop, usage } = run;
  const { color, text } = statusOf(run);
  const items = failedItems(run);
  const culprit = stop?.error?.branch && run.lanes.get(stop.error.branch);
  const ranks = [
    ["Slowest", "time", true],
    ["Most tokens", "tokens", usage.input_tokens + usage.output_tokens],
    ["Costliest", "cost", usage.cost],
  ].map(([name, order, has]) => (has ? button(`${name}`, () => links.rank(run, `${order}`), "link") : null));
  const where = culprit && button(culprit.path, () => links.reveal(culprit), "link");
  const output =
    stop?.output == null
      ? note("It has no output.")
      : valueBlock(stop.output, typeof stop.output === "string" ? 8000 : 1500);
  return [
    stop?.error && el("div", `cause ${run.status}`, valueBlock(causeText(stop.error)), where),
    links.retry?.(run),
    items.length > 0 && itemList(items, links),
    run.status === "completed" && el("div", "reply", output),
    el(
      "div",
      "facts",
      badge(color, text),
      stop && el("span", "muted", withDots(duration(run.worked(run.start)), usageText(usage))),
      stop && run.lanes.size > 2 && el("span", "ranks", ...ranks),
    ),
  ];
}

/** @param {FailedItem[]} items @param {Links} links */
function itemList(items, links) {
  const list = el("ul", "failed-items");
  const more = button("", () => show(MORE_ITEMS), "link");
  /** @param {number} size */
  function show(size) {
    for (const { name, lane, error, input } of items.slice(list.children.length, list.children.length + size)) {
      const link = button(name, () => links.reveal(lane), "link");
      const given = input !== undefined && titled("Input", textBlock(input, "", 400));
      list.append(el("li", "cause failed", link, valueBlock(causeText(error), 400), given));
    }
    more.textContent = `Show more: ${number(items.length - list.children.length)} are left`;
    more.hidden = list.children.length === items.length;
  }
  show(FIRST_ITEMS);
  return el("div", {}, list, more);
}
