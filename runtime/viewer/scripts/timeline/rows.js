// Which lanes get a row, and in what order: those outside collapsed lanes, or those that a search finds.

/** @import { Lane } from "./lane.js" */
/** @import { Layout } from "./layout.js" */
import { costText, count, duration } from "../common/format.js";

/** @typedef {{ of: (lane: Lane, now: number) => number, text: (value: number) => string }} Measure */

export const MANY_SIBLINGS = 30;
const MANY_RUNS = 5;

/** @type {Record<string, Measure>} */
export const MEASURES = {
  time: { of: (lane, now) => lane.worked(now), text: duration },
  tokens: { of: ({ usage }) => usage.input_tokens + usage.output_tokens, text: (value) => count(value, "token") },
  cost: { of: ({ usage }) => usage.cost, text: costText },
};

export class Outline {
  /**
   * Whether the reader expanded or collapsed single lanes.
   * @type {Map<Lane, boolean>}
   */
  chosen = new Map();
  /**
   * Or all of them.
   * @type {boolean | null}
   */
  allOpen = null;
  /** @type {((lane: Lane) => boolean) | null} */ wanted = null;
  /**
   * Of the lanes that are wanted.
   * @type {Set<Lane>}
   */
  ancestors = new Set();
  /**
   * Siblings are sorted by this, most first.
   * @type {Measure | undefined}
   */
  order;
  now = 0;
  found = 0;

  /** @param {Layout} layout */
  constructor(layout) {
    this.layout = layout;
  }

  /** @param {Lane} lane */
  isOpen(lane) {
    return this.chosen.get(lane) ?? (this.wanted ? this.ancestors.has(lane) : (this.allOpen ?? this.startsOpen(lane)));
  }

  /** @param {Lane} lane */
  startsOpen(lane) {
    if (lane.parent) return lane.parent.children.length <= MANY_SIBLINGS;
    return lane === this.layout.lastRun || this.layout.runs.size <= MANY_RUNS;
  }

  /** @param {Lane[]} lanes */
  sorted(lanes) {
    const { order, now } = this;
    return order ? lanes.toSorted((a, b) => order.of(b, now) - order.of(a, now)) : lanes;
  }

  /**
   * What a row shows at its right.
   * @param {Lane} lane
   */
  figure(lane) {
    const { of, text } = this.order ?? MEASURES.time;
    return text(of(lane, this.now));
  }

  rows() {
    const matches = new Set();
    this.ancestors.clear();
    for (const run of this.wanted ? this.layout.runs.values() : []) {
      for (const lane of run.lanes.values()) {
        if (!this.wanted?.(lane)) continue;
        matches.add(lane);
        for (let up = lane.parent; up && !this.ancestors.has(up); up = up.parent) this.ancestors.add(up);
      }
    }
    this.found = matches.size;
    /** @type {Lane[]} */
    const rows = [];
    /** @param {Lane[]} lanes @param {boolean} filtered */
    const visit = (lanes, filtered) => {
      for (const lane of this.sorted(lanes)) {
        if (filtered && !matches.has(lane) && !this.ancestors.has(lane)) continue;
        rows.push(lane);
        if (this.isOpen(lane)) visit(lane.children, this.ancestors.has(lane));
      }
    };
    visit(this.layout.roots, Boolean(this.wanted));
    return rows;
  }
}
