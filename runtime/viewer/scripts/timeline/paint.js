// Draws the axis and the visible lanes' bars on one canvas.

/** @import { Lane, Mark, Span } from "./lane.js" */
/** @import { Scale } from "./scale.js" */
import { inert } from "../common/dom.js";
import { clamp, clock, duration, withDots } from "../common/format.js";
import { WORK } from "./lane.js";
import { MANY_SIBLINGS } from "./rows.js";

/** @typedef {{ kind: Mark["kind"], x: number }} PlacedMark */
/**
 * @typedef {{ heights: Record<string, Float64Array>, totals: Float64Array, most: number, marks: PlacedMark[] }} Summary
 */

/** The height of a lane's drawing. A row may be higher. */
export const DRAWING = 24;
export const AXIS = 26;
const MARGIN = 12;
const KINDS = ["model", "tool", "step", "approval", "message", "answer", "time", "queue"];
const GLYPHS = { failure: "\u2715", retry: "\u21bb", resume: "\u25b8" };
const MAX_BARS = 2000;
const MAX_GLYPHS = 12;
const MAX_SUMMARIES = 200;
const TICK_PIXELS = 90;
const LONG_TICKS = [15, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200, 86400];

/** @type {{ scale: Scale | null, key: string, lanes: Map<Lane, Summary> }} */
let summaries = { scale: null, key: "", lanes: new Map() };

/** One frame. `view` is the range of places that fills the width to the right of the labels. */
export class Painter {
  /** @type {Record<string, string>} */ colors = {};

  /**
   * @param {HTMLCanvasElement} canvas
   * @param {{ width: number, height: number, labels: number, scale: Scale, view: { from: number, to: number },
   *   critical: Set<Lane | Span> }} frame
   */
  constructor(canvas, { width, height, labels, scale, view, critical }) {
    this.width = width;
    this.height = height;
    this.labels = labels;
    this.scale = scale;
    this.view = view;
    this.critical = critical;
    this.left = labels + MARGIN;
    this.pixels = Math.max(1, width - this.left - MARGIN);
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
    this.style = getComputedStyle(canvas);
    this.pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
    this.pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(this.pen, { font: `11px ${this.style.fontFamily}`, textBaseline: "middle" });
  }

  /** @param {string} name */
  color(name) {
    this.colors[name] ??= this.style.getPropertyValue(`--${name}`);
    return this.colors[name];
  }

  /** @param {number} place */
  xOf(place) {
    return this.left + ((place - this.view.from) / (this.view.to - this.view.from)) * this.pixels;
  }

  /** @param {number} x */
  placeAt(x) {
    return this.view.from + ((x - this.left) / this.pixels) * (this.view.to - this.view.from);
  }

  /** @param {number} time */
  x(time) {
    return clamp(this.xOf(this.scale.place(time)), this.labels - 8, this.width + 8);
  }

  /** @param {string} color @param {number} x @param {number} y @param {number} width @param {number} height */
  box(color, x, y, width, height, alpha = 1) {
    Object.assign(this.pen, { fillStyle: this.color(color), globalAlpha: alpha });
    this.pen.fillRect(x, y, width, height);
    this.pen.globalAlpha = 1;
  }

  /** @param {string} color @param {string} text @param {number} x @param {number} y */
  text(color, text, x, y, room = Infinity) {
    text = inert(text);
    if (room < 16 || this.pen.measureText(text).width > room) return false;
    this.pen.fillStyle = this.color(color);
    this.pen.fillText(text, x, y);
    return true;
  }

  /** @param {number} top */
  clip(top) {
    this.pen.beginPath();
    this.pen.rect(this.labels, top, this.width, this.height);
    this.pen.clip();
  }

  /** Each busy stretch starts with the time of day, and counts from there. */
  axis() {
    this.box("panel", 0, 0, this.width, AXIS);
    this.box("line", 0, AXIS - 1, this.width, 1);
    this.box("line", this.labels - 1, 0, 1, this.height);
    if (this.labels) this.text("muted", "Branch", 14, AXIS / 2);
    this.clip(0);
    for (const piece of this.scale.pieces) {
      const [left, right] = [this.xOf(piece.left), this.xOf(piece.right)];
      const [from, to] = [Math.max(left, this.labels), Math.min(right, this.width)];
      if (to <= from) continue;
      const seconds = piece.to - piece.from;
      if (piece.isIdle) {
        this.box("muted", from, 0, to - from, this.height, 0.11);
        const labels = [`${duration(seconds)} idle`, duration(seconds), "\u22ef"];
        labels.some((label) => this.text("muted", label, from + 4, AXIS / 2, to - from - 6));
        continue;
      }
      const perSecond = (right - left) / seconds;
      const step = tickStep(TICK_PIXELS / perSecond);
      for (let tick = Math.ceil((from - left) / perSecond / step); left + tick * step * perSecond < to; tick++) {
        const x = Math.round(left + tick * step * perSecond);
        const label = tick ? `+${tickLabel(tick * step, step)}` : clock(piece.from);
        this.box("line", x, 0, 1, this.height, 0.7);
        this.text("muted", label, x + 4, AXIS / 2, to - x - 4);
      }
    }
    this.clip(AXIS);
  }

  /** @param {Lane} lane @param {number} y @param {boolean} collapsed */
  lane(lane, y, collapsed) {
    const [left, right] = [this.x(lane.start), this.x(lane.end)];
    const width = Math.max(right - left, 2);
    const outOfSight = collapsed ? lane.children.length > 0 : lane.children.length > MANY_SIBLINGS;
    const summed = outOfSight || lane.spans.length > MAX_BARS;
    this.box(lane.status === "failed" ? "failure" : "agent", left, y + 10, width, 3, 0.8);
    if (summed) this.densityBand(lane, y);
    else for (const span of lane.spans) this.span(span, y);
    if (lane.parent && this.critical.has(lane)) {
      const own = summed ? [] : lane.spans.filter((span) => this.critical.has(span));
      // Under an expanded lane only the children are underlined, so that the critical path does not overlap itself.
      const parts = own.length || (lane.children.length && !collapsed) ? own : [lane];
      for (const { start, end } of parts) {
        this.box("path", this.x(start), y + 20, Math.max(this.x(end) - this.x(start), 2), 2);
      }
    }
    this.marks(summed ? this.summary(lane).marks : this.thinMarks(lane.marks), y);
  }

  /** @param {Span} span @param {number} y */
  span(span, y) {
    const left = this.x(span.start);
    const width = Math.max(this.x(span.end) - left - 1, 2);
    const works = WORK.has(span.kind);
    this.box(span.kind, left, y + 4, width, 15);
    if (span.failed) this.box("page", left, y + 4, width, 15, 0.35);
    if (!works && width > 2) this.box("page", left + 1, y + 5, width - 2, 13, 0.8);
    const x = Math.max(left, this.labels) + (span.lane.marks.length ? 15 : 5);
    const room = left + width - x - 4;
    if (room < 16) return;
    const took = duration(Math.min(span.end, this.scale.now) - span.start);
    [withDots(span.label, took), took].some((label) => this.text(works ? "on-bar" : "text", label, x, y + 12, room));
  }

  /**
   * All the spans in and under a lane, stacked by how many are open at each pixel.
   * @param {Lane} lane
   * @param {number} y
   */
  densityBand(lane, y) {
    const { heights, totals, most } = this.summary(lane);
    for (let x = this.labels; x < this.width; x++) {
      if (totals[x] < 1e-6) continue;
      const each = Math.max(3, (15 * totals[x]) / most) / totals[x];
      let bottom = y + 11.5 + (totals[x] * each) / 2;
      for (const kind of KINDS) {
        const height = heights[kind][x] * each;
        bottom -= height;
        if (height > 0.01) this.box(kind, x, bottom, 1, height, WORK.has(kind) ? 1 : 0.45);
      }
    }
  }

  /**
   * This walks the whole subtree, so it is cached until something other than the scroll position changes.
   * @param {Lane} top
   */
  summary(top) {
    const key = [this.view.from, this.view.to, this.width].join();
    if (summaries.scale !== this.scale || summaries.key !== key || summaries.lanes.size > MAX_SUMMARIES) {
      summaries = { scale: this.scale, key, lanes: new Map() };
    }
    const known = summaries.lanes.get(top);
    if (known) return known;
    const size = Math.ceil(this.width) + 12;
    const heights = Object.fromEntries(KINDS.map((kind) => [kind, new Float64Array(size)]));
    const totals = new Float64Array(size);
    /** @type {Mark[]} */
    const marks = [];
    /** @param {Float64Array} counts @param {number} x @param {number} by */
    const change = (counts, x, by) => {
      x = Math.max(x, 0);
      const pixel = Math.floor(x);
      counts[pixel] += by * (pixel + 1 - x);
      counts[pixel + 1] += by * (x - pixel);
    };
    const subtree = [top];
    for (const lane of subtree) {
      for (const child of lane.children) subtree.push(child);
      for (const mark of lane.marks) marks.push(mark);
      for (const span of lane.spans) {
        change(heights[span.kind], this.x(span.start), 1);
        change(heights[span.kind], this.x(span.end), -1);
      }
    }
    for (const counts of Object.values(heights)) {
      for (let x = 1; x < size; x++) {
        counts[x] += counts[x - 1];
        totals[x] += counts[x];
      }
    }
    const summary = { heights, totals, most: Math.max(1, ...totals), marks: this.thinMarks(marks) };
    summaries.lanes.set(top, summary);
    return summary;
  }

  /**
   * The visible marks, thinned to one of each kind for every few pixels.
   * @param {Mark[]} marks
   */
  thinMarks(marks) {
    /** @type {Map<string, PlacedMark>} */
    const spots = new Map();
    for (const { kind, time } of marks) {
      const x = this.x(time);
      if (x >= this.labels && x <= this.width) spots.set(`${kind} ${Math.round(x / 4)}`, { kind, x });
    }
    return [...spots.values()];
  }

  /**
   * Many marks would hide the bars, so they shrink to ticks: failures above, and the others below.
   * @param {PlacedMark[]} marks
   * @param {number} y
   */
  marks(marks, y) {
    for (const { kind, x } of marks) {
      if (marks.length > MAX_GLYPHS) {
        this.box(kind, x - 1, y + (kind === "failure" ? 0 : 20), 2, 4);
        continue;
      }
      const middle = x + (kind === "failure" ? -6 : 6);
      this.pen.beginPath();
      this.pen.arc(middle, y + 11.5, 6, 0, 2 * Math.PI);
      this.pen.fillStyle = this.color(kind);
      this.pen.fill();
      this.text("on-bar", GLYPHS[kind], middle - this.pen.measureText(GLYPHS[kind]).width / 2, y + 12);
    }
  }
}

/** @param {number} least */
function tickStep(least) {
  if (least > 10) return LONG_TICKS.find((step) => step >= least) ?? Math.ceil(least / 86400) * 86400;
  const power = 10 ** Math.floor(Math.log10(least));
  return ([1, 2, 5].find((factor) => factor * power >= least) ?? 10) * power;
}

/** @param {number} seconds @param {number} step */
function tickLabel(seconds, step) {
  if (step >= 60) return duration(seconds).replace(/ 0 \w+$/, "");
  return seconds < 1 ? `${+(seconds * 1000).toFixed(3)} ms` : `${+seconds.toFixed(6)} s`;
}
