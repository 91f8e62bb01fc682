// The failed items and branches of a run that a join has counted: those that `retry_failed` would run again.

/** @import { Lane, Run } from "../timeline/lane.js" */
/** @import { Failure, LogEvent } from "../common/types.js" */
import { traitsOf } from "../common/traits.js";

/**
 * `input` is undefined if the log does not have it.
 * @typedef {{ name: string, lane: Lane, error: Failure, input: unknown }} FailedItem
 */

/** @type {WeakMap<LogEvent, FailedItem[]>} */
const byStop = new WeakMap();

/**
 * None until the run has stopped.
 * @param {Run} run
 */
export function failedItems(run) {
  if (!run.stop || run.isOpen) return [];
  const items = byStop.get(run.stop) ?? run.children.flatMap((root) => [...failedWithin(root)]);
  byStop.set(run.stop, items);
  return items;
}

/** @param {Lane} lane @param {string} kind */
const last = (lane, kind) => lane.events.findLast((event) => event.kind === kind);

/** @param {Lane} lane @returns {Generator<FailedItem>} */
function* failedWithin(lane) {
  const { leaf, per_item } = traitsOf(lane.type);
  if (leaf) return;
  const streamed = new Map(lane.events.filter((e) => e.kind === "item_finished").map((e) => [e.index, e]));
  for (const { index, child, error, input } of streamed.values()) {
    if (error && !child) yield { name: `${lane.path}, item ${index}`, lane, error, input };
  }
  const [winners, stale] = [last(lane, "joined")?.winners, new Set(last(lane, "agent_finished")?.stale)];
  for (const child of lane.children) {
    if (stale.has(child.path) || (winners && !winners.includes(child.index))) continue;
    const end = child.status === "failed" && (per_item || lane.status !== "failed") && last(child, "agent_finished");
    if (!end) yield* failedWithin(child);
    else
      yield {
        name: child.path,
        lane: child,
        error: end.error,
        input: (streamed.get(child.index) ?? settled(child) ?? end).input,
      };
  }
}

/**
 * An item's entry in the output of its `settled` map, if that was logged.
 * @param {Lane} item
 */
function settled({ parent, run, index }) {
  const output = parent && (parent.depth === 1 ? run.stop : last(parent, "agent_finished"))?.output;
  const isWhole = parent && Array.isArray(output) && output.length === parent.children.length;
  return isWhole && output[index]?.status === "failed" && "input" in output[index] ? output[index] : undefined;
}

/**
 * A run's status, which for one that has completed also says how much of it failed.
 * @param {Run} run
 */
export function statusOf(run) {
  const failed = run.status === "completed" ? failedItems(run).length : 0;
  return failed
    ? { color: "partial", text: `completed, ${failed.toLocaleString("en")} failed` }
    : { color: run.statusLabel, text: run.statusLabel };
}
