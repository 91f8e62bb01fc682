// The critical path: from a lane's end, go back to what finished last, then to what finished last before that began.

import { traitsOf } from "../common/traits.js";
/** @import { Span } from "./lane.js" */
/** @import { Layout } from "./layout.js" */
import { Lane } from "./lane.js";

/**
 * The lanes and spans on each run's path.
 * @param {Layout} layout
 */
export function criticalPath(layout) {
  /** @type {Set<Lane | Span>} */
  const path = new Set();
  /** @type {Lane[]} */
  const pending = [...layout.runs.values()];
  for (const lane of pending) {
    path.add(lane);
    for (const part of chainWithin(lane)) part instanceof Lane ? pending.push(part) : path.add(part);
  }
  return path;
}

/** @param {Lane} lane */
function* chainWithin(lane) {
  // A branch that lost a race is cancelled after the winner ends, but nothing waited for it.
  const awaited = lane.children.filter((child) => child.status !== "cancelled");
  const children = awaited.length && lane.status !== "cancelled" ? awaited : lane.children;
  // A timeout that has not fired delayed nothing.
  const spans = lane.spans.filter(
    (span) => span.closing?.kind === "timer_fired" || !(span.kind === "time" && span.label === "deadline"),
  );
  const parts = [...children, ...spans].sort((a, b) =>
    a.endSeq === b.endSeq ? a.startSeq - b.startSeq : b.endSeq - a.endSeq,
  );
  /** @type {Lane | Span | null} */
  let next = null;
  for (const part of parts) {
    if (next && !(part.endSeq <= next.startSeq && mayDelay(lane, part, next))) continue;
    next = part;
    yield part;
  }
}

/**
 * A map's item waits for the slot of an earlier one. Declared children that run at once wait only along edges.
 * @param {Lane} lane
 * @param {Lane | Span} earlier
 * @param {Lane | Span} later
 */
function mayDelay(lane, earlier, later) {
  if (!(earlier instanceof Lane && later instanceof Lane)) return true;
  const { positional, sequential } = traitsOf(lane.type);
  return !positional || sequential || later.after.includes(earlier.index);
}
