// Which lanes get a row: those that are not inside a collapsed lane, or those that a search finds, with their ancestors.

const MANY_SIBLINGS = 30;
const MANY_RUNS = 5;

class Outline {
  /** What the reader chose, for single lanes and for all. */
  chosen = new Map();
  allOpen = null;
  wanted = null;
  found = 0;

  constructor(layout) {
    this.layout = layout;
  }

  setAll(open) {
    this.chosen.clear();
    this.allOpen = open;
  }

  isOpen(lane) {
    return this.chosen.get(lane) ?? (this.wanted ? this.leading.has(lane) : (this.allOpen ?? this.opensAtFirst(lane)));
  }

  opensAtFirst(lane) {
    if (lane.parent) return lane.parent.children.length <= MANY_SIBLINGS;
    return lane === this.layout.lastRun || this.layout.runs.size <= MANY_RUNS;
  }

  rows() {
    const matches = new Set();
    this.leading = new Set();
    for (const run of this.wanted ? this.layout.runs.values() : []) {
      for (const lane of run.lanes.values()) {
        if (!this.wanted(lane)) continue;
        matches.add(lane);
        for (let above = lane.parent; above && !this.leading.has(above); above = above.parent) this.leading.add(above);
      }
    }
    this.found = matches.size;
    const rows = [];
    const visit = (lanes, filtered) => {
      for (const lane of lanes) {
        if (filtered && !matches.has(lane) && !this.leading.has(lane)) continue;
        rows.push(lane);
        if (this.isOpen(lane)) visit(lane.children, this.leading.has(lane));
      }
    };
    visit(this.layout.roots, Boolean(this.wanted));
    return rows;
  }
}
