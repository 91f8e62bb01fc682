// The critical path: from a lane's end, go back to what finished last, then to what finished last before that began.

/** The lanes and spans on each run's path. */
function criticalPath(layout) {
  const path = new Set();
  const pending = [...layout.runs.values()];
  while (pending.length) {
    const lane = pending.pop();
    path.add(lane);
    for (const part of chainWithin(lane)) part instanceof Lane ? pending.push(part) : path.add(part);
  }
  return path;
}

function* chainWithin(lane) {
  // A branch that lost a race is cancelled after the winner ends, but nothing waited for it.
  const awaited = lane.children.filter((child) => child.status !== "cancelled");
  const children = awaited.length && lane.status !== "cancelled" ? awaited : lane.children;
  // A timeout that has not fired delayed nothing.
  const spans = lane.spans.filter((span) => span.fired || !(span.kind === "time" && span.label === "deadline"));
  const parts = [...children, ...spans].sort((a, b) =>
    a.endSeq === b.endSeq ? a.startSeq - b.startSeq : b.endSeq - a.endSeq,
  );
  let next = null;
  for (const part of parts) {
    if (next && !(part.endSeq <= next.startSeq && mayDelay(lane, part, next))) continue;
    yield (next = part);
  }
}

/** A map's item waits for the slot of an earlier one. Declared children that run at once wait only along edges. */
function mayDelay(lane, earlier, later) {
  if (!(earlier instanceof Lane && later instanceof Lane)) return true;
  const { positional, sequential } = TRAITS[lane.type] ?? {};
  return !positional || sequential || later.after.includes(earlier.index);
}
