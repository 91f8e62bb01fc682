// Which lanes get a row: those outside collapsed lanes, or those that a search finds, with their ancestors.

const MANY_SIBLINGS = 30;
const MANY_RUNS = 5;

class Outline {
  /** Whether the reader expanded or collapsed single lanes, or all of them. */
  chosen = new Map();
  allOpen = null;
  wanted = null;
  found = 0;

  constructor(layout) {
    this.layout = layout;
  }

  isOpen(lane) {
    return this.chosen.get(lane) ?? (this.wanted ? this.ancestors.has(lane) : (this.allOpen ?? this.startsOpen(lane)));
  }

  startsOpen(lane) {
    if (lane.parent) return lane.parent.children.length <= MANY_SIBLINGS;
    return lane === this.layout.lastRun || this.layout.runs.size <= MANY_RUNS;
  }

  rows() {
    const matches = new Set();
    this.ancestors = new Set(); // Of the matches.
    for (const run of this.wanted ? this.layout.runs.values() : []) {
      for (const lane of run.lanes.values()) {
        if (!this.wanted(lane)) continue;
        matches.add(lane);
        for (let up = lane.parent; up && !this.ancestors.has(up); up = up.parent) this.ancestors.add(up);
      }
    }
    this.found = matches.size;
    const rows = [];
    const visit = (lanes, filtered) => {
      for (const lane of lanes) {
        if (filtered && !matches.has(lane) && !this.ancestors.has(lane)) continue;
        rows.push(lane);
        if (this.isOpen(lane)) visit(lane.children, this.ancestors.has(lane));
      }
    };
    visit(this.layout.roots, Boolean(this.wanted));
    return rows;
  }
}
