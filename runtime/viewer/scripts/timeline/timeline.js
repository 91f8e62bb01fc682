// Puts one session's toolbar, lanes and details together.

/** @import { Lane, Run, Span } from "./lane.js" */
import { parameter, remember } from "../common/address.js";
import { byId, inputById, setText } from "../common/dom.js";
import { number } from "../common/format.js";
import { criticalPath } from "./critical.js";
import { Details } from "./details.js";
import { Lanes } from "./lanes.js";
import { Layout } from "./layout.js";
import { MEASURES, Outline } from "./rows.js";
import { Scale } from "./scale.js";

/** The controls whose values are kept in the address. */
const FILTERS = ["find", "filter", "order"];

export class Timeline {
  details = new Details(() => {
    this.lanes.select(null);
    this.lanes.tree.focus();
  });
  /** @type {Lanes} */
  lanes = new Lanes(new Outline(new Layout()), (lane, span) => this.details.open(lane, span));
  /** @type {Set<Lane | Span>} */ critical = new Set();
  criticalAt = -1;

  constructor() {
    byId("expand").onclick = () => this.resetOutline(true);
    byId("collapse").onclick = () => this.resetOutline(false);
    byId("zoom-in").onclick = () => this.lanes.zoom(2);
    byId("zoom-out").onclick = () => this.lanes.zoom(0.5);
    byId("zoom-fit").onclick = () => this.lanes.setView(0, 1);
    byId("shorten").onchange = () => this.refresh();
    byId("more-tools").onclick = () => {
      byId("more-tools").ariaExpanded = `${byId("tools").classList.toggle("whole")}`;
    };
    for (const id of FILTERS) byId(id).oninput = () => this.setFilters({});
  }

  get outline() {
    return this.lanes.outline;
  }

  /** @param {Record<string, string>} values */
  setFilters(values) {
    for (const [id, value] of Object.entries(values)) inputById(id).value = value;
    remember(Object.fromEntries(FILTERS.map((id) => [id, inputById(id).value])));
    this.lanes.tree.scrollTop = 0;
    this.resetOutline(this.outline.allOpen);
  }

  /** @param {boolean | null} allOpen */
  resetOutline(allOpen) {
    this.outline.chosen.clear();
    this.outline.allOpen = allOpen;
    this.refresh();
  }

  /** @param {Layout} layout */
  open(layout) {
    this.lanes.outline = new Outline(layout);
    this.criticalAt = -1;
    this.lanes.zoomed = null;
    this.lanes.select(null);
    for (const id of FILTERS) inputById(id).value = parameter(id);
  }

  /**
   * Opens a lane's details.
   * @param {Lane} lane
   */
  reveal(lane) {
    if (this.outline.wanted) this.setFilters({ find: "", filter: "" });
    for (let up = lane.parent; up; up = up.parent) this.outline.chosen.set(up, true);
    this.lanes.show();
    this.lanes.select(lane);
    byId("details").focus();
  }

  /**
   * Sorts by a measure, and opens the way to the branch of this run that has the most.
   * @param {Run} run
   * @param {string} order
   */
  rank(run, order) {
    this.lanes.select(null);
    this.setFilters({ find: "", filter: "", order });
    for (let lane = /** @type {Lane} */ (run); lane; lane = this.outline.sorted(lane.children)[0]) {
      this.outline.chosen.set(lane, true);
    }
    this.lanes.show();
    this.lanes.tree.scrollTop = this.lanes.rows.indexOf(run) * this.lanes.rowHeight;
    this.lanes.tree.focus();
  }

  refresh(now = this.outline.now) {
    const { outline } = this;
    const { layout } = outline;
    if (this.criticalAt !== layout.seq) [this.critical, this.criticalAt] = [criticalPath(layout), layout.seq];
    Object.assign(outline, { now, wanted: this.wanted(), order: MEASURES[inputById("order").value] });
    this.lanes.show(new Scale(layout, now, inputById("shorten").checked), this.critical);
    this.details.update();
    byId("canvas").hidden = !layout.seq;
    byId("no-events").hidden = layout.seq > 0;
    setText(byId("found"), outline.wanted ? `${number(outline.found)} found` : "");
  }

  wanted() {
    const text = inputById("find").value.trim().toLowerCase();
    /** @type {Record<string, ((lane: Lane) => boolean) | undefined>} */
    const tests = {
      critical: (lane) => this.critical.has(lane),
      failures: (lane) => lane.hasFailure,
      waiting: (lane) => lane.status === "waiting",
    };
    const test = tests[inputById("filter").value];
    if (!text && !test) return null;
    return (/** @type {Lane} */ lane) =>
      lane.path !== "" && (!test || test(lane)) && lane.path.toLowerCase().includes(text);
  }
}
