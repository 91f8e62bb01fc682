// The scrolling tree of lanes, and its mouse and keys. Only the rows in sight are elements.

/** @import { Lane, Span } from "./lane.js" */
/** @import { Outline } from "./rows.js" */
import { byId, el, inert, setText } from "../common/dom.js";
import { clamp, duration, number, withDots } from "../common/format.js";
import { traitsOf } from "../common/traits.js";
import { Layout } from "./layout.js";
import { AXIS, DRAWING, Painter } from "./paint.js";
import { Scale } from "./scale.js";

/** In a narrower chart, a row has its name above its bars, and is high enough for a finger. */
const NARROW = 480;
const NARROW_ROW = 46;
const SPARE_ROWS = 4;
const MIN_VIEW_WIDTH = 1e-6;

/** @param {Event} event */
const isOnTwist = (event) => /** @type {Element} */ (event.target).matches(".twist");

export class Lanes {
  tree = byId("lanes");
  /** @type {Lane[]} */ rows = [];
  /** @type {Map<Lane, HTMLElement>} */ elements = new Map();
  /** @type {Lane | null} */ selected = null;
  /** @type {Set<Lane | Span>} */ critical = new Set();
  /** @type {Painter | undefined} */ painter;
  /** @type {{ x: number, moved: boolean } | undefined} */ drag;
  scale = new Scale(new Layout(), 0, false);
  /**
   * The times at the view's edges, which stay put while a live run grows. Null shows everything.
   * @type {{ from: number, to: number } | null}
   */
  zoomed = null;

  /**
   * @param {Outline} outline
   * @param {(lane: Lane | null, span?: Span) => void} onSelect It gets no lane when the selection is cleared.
   */
  constructor(outline, onSelect) {
    this.outline = outline;
    this.onSelect = onSelect;
    this.tree.addEventListener("scroll", () => this.draw());
    this.tree.addEventListener("keydown", (event) => this.onKey(event));
    this.tree.addEventListener("click", (event) => this.onClick(event));
    this.tree.addEventListener("dblclick", (event) => isOnTwist(event) || this.fit(this.selected));
    this.tree.addEventListener("wheel", (event) => this.onWheel(event), { passive: false });
    this.tree.addEventListener("pointerdown", (event) => {
      this.drag = { x: event.clientX, moved: false };
    });
    this.tree.addEventListener("pointermove", (event) => this.onMove(event));
    new ResizeObserver(() => this.draw()).observe(this.tree);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.draw());
  }

  show(scale = this.scale, critical = this.critical) {
    Object.assign(this, { scale, critical, rows: this.outline.rows() });
    this.draw();
  }

  get rowHeight() {
    return this.tree.offsetWidth < NARROW ? NARROW_ROW : DRAWING;
  }

  get view() {
    const { zoomed, scale } = this;
    return zoomed ? { from: scale.place(zoomed.from), to: scale.place(zoomed.to) } : { from: 0, to: 1 };
  }

  /** @param {number} from @param {number} width */
  setView(from, width) {
    from = clamp(from, 0, 1 - width);
    const times = { from: this.scale.time(from), to: this.scale.time(from + width) };
    if (times.to > times.from) this.zoomed = width >= 1 ? null : times;
    this.draw();
  }

  /** @param {number} factor */
  zoom(factor, around = (this.view.from + this.view.to) / 2) {
    const { from, to } = this.view;
    const width = clamp((to - from) / factor, MIN_VIEW_WIDTH, 1);
    this.setView(around - ((around - from) * width) / (to - from), width);
  }

  /** @param {number} pixels */
  pan(pixels) {
    const { from, to } = this.view;
    if (this.painter) this.setView(from + (pixels / this.painter.pixels) * (to - from), to - from);
  }

  /** @param {Lane | null} lane */
  fit(lane) {
    if (!lane) return;
    const [from, to] = [this.scale.place(lane.start), this.scale.place(lane.end)];
    const width = clamp((to - from) * 1.1, MIN_VIEW_WIDTH, 1);
    this.setView((from + to - width) / 2, width);
  }

  draw() {
    const { scale, view, critical, rowHeight } = this;
    if (!this.tree.offsetWidth) return;
    byId("rows").style.height = `${this.rows.length * rowHeight}px`;
    const { clientWidth: width, clientHeight: height, scrollTop } = this.tree;
    const labels = rowHeight === NARROW_ROW ? 0 : Math.round(clamp(width * 0.36, 260, 380));
    this.tree.classList.toggle("narrow", !labels);
    this.tree.style.setProperty("--labels", labels ? `${labels}px` : "100%");
    this.tree.style.setProperty("--row", `${rowHeight}px`);
    const canvas = /** @type {HTMLCanvasElement} */ (byId("canvas"));
    this.painter = new Painter(canvas, { width, height: height + AXIS, labels, scale, view, critical });
    this.painter.axis();
    const first = Math.max(0, Math.floor(scrollTop / rowHeight) - SPARE_ROWS);
    const visible = new Set(this.rows.slice(first, Math.ceil((scrollTop + height) / rowHeight) + SPARE_ROWS));
    for (const [lane, row] of this.elements) {
      if (visible.has(lane)) continue;
      row.remove();
      this.elements.delete(lane);
    }
    let top = first * rowHeight;
    /** @type {HTMLElement | null} */
    let previous = null;
    for (const lane of visible) {
      // A row is moved only if the order has changed, since that would swallow a click in progress.
      const row = this.elements.get(lane) ?? this.newRow(lane);
      /** @type {Node | null} */
      const place = previous ? previous.nextSibling : byId("rows").firstChild;
      if (place !== row) byId("rows").insertBefore(row, place);
      this.elements.set(lane, row);
      this.updateRow(row, lane, top);
      previous = row;
      this.painter.lane(lane, AXIS + top + rowHeight - DRAWING - scrollTop, !this.outline.isOpen(lane));
      top += rowHeight;
    }
    this.tree.setAttribute("aria-activedescendant", (this.selected && this.elements.get(this.selected)?.id) ?? "");
  }

  /** @param {Lane} lane */
  newRow(lane) {
    const parts = ["twist", "name", "type", "took"].map((className) => el("span", { className }));
    const label = el("div", { className: "label", title: lane.path }, ...parts);
    label.style.setProperty("--indent", `${6 + Math.min(lane.depth, 8) * 12}px`);
    setText(parts[1], lane.name);
    const id = `lane-${lane.startSeq}-${lane.depth}`;
    return el("div", { id, role: "treeitem", ariaLevel: `${lane.depth + 1}` }, label);
  }

  /** @param {HTMLElement} row @param {Lane} lane @param {number} top */
  updateRow(row, lane, top) {
    const [, , type, took] = row.children[0].children;
    const { statusLabel, children } = lane;
    row.className = `row ${statusLabel}${this.critical.has(lane) ? " critical" : ""}`;
    row.style.top = `${top}px`;
    row.ariaSelected = `${lane === this.selected}`;
    row.ariaExpanded = children.length ? `${this.outline.isOpen(lane)}` : null;
    const items = traitsOf(lane.type).per_item ? ` of ${number(children.length)}` : "";
    setText(
      type,
      withDots(
        (!lane.parent && lane.run.started.topology) || lane.type + items,
        statusLabel !== "completed" && statusLabel,
      ),
    );
    setText(took, this.outline.figure(lane));
  }

  /** @param {Lane | null} lane @param {Span} [span] */
  select(lane, span) {
    this.selected = lane;
    this.onSelect(lane, span);
    const top = lane ? this.rows.indexOf(lane) * this.rowHeight : -1;
    const { scrollTop, clientHeight } = this.tree;
    if (top >= 0) this.tree.scrollTop = Math.max(Math.min(scrollTop, top), top + this.rowHeight - clientHeight);
    this.draw();
  }

  /** @param {Lane} lane @param {boolean} open */
  setOpen(lane, open) {
    this.outline.chosen.set(lane, open);
    this.show();
  }

  /** @param {MouseEvent} event */
  xOf(event) {
    return event.clientX - this.tree.getBoundingClientRect().left;
  }

  /** @param {Event} event */
  laneAt(event) {
    return [...this.elements].find(([, row]) => row.contains(/** @type {Node} */ (event.target)));
  }

  /** @param {Lane} lane @param {MouseEvent} event */
  spanAt(lane, event) {
    const [x, painter] = [this.xOf(event), this.painter];
    if (!painter || x < painter.labels || (!painter.labels && /** @type {Element} */ (event.target).closest(".label")))
      return undefined;
    return lane.spans.findLast((span) => painter.x(span.start) - 2 <= x && x <= painter.x(span.end) + 2);
  }

  /** @param {MouseEvent} event */
  onClick(event) {
    const [lane] = this.laneAt(event) ?? [];
    if (!lane || this.drag?.moved) return;
    if (isOnTwist(event) && lane.children.length) this.setOpen(lane, !this.outline.isOpen(lane));
    else this.select(lane, this.spanAt(lane, event));
  }

  /** @param {PointerEvent} event */
  onMove(event) {
    const { drag } = this;
    if (drag && event.buttons === 1 && (drag.moved || Math.abs(event.clientX - drag.x) > 4)) {
      this.pan(drag.x - event.clientX);
      this.drag = { x: event.clientX, moved: true };
    }
    const [lane, row] = this.laneAt(event) ?? [];
    if (!lane || !row) return;
    const span = this.spanAt(lane, event);
    row.title = span ? withDots(inert(span.label), duration(Math.min(span.end, this.scale.now) - span.start)) : "";
  }

  /** @param {WheelEvent} event */
  onWheel(event) {
    if (event.ctrlKey || event.metaKey) {
      this.zoom(Math.exp(-clamp(event.deltaY, -40, 40) / 100), this.painter?.placeAt(this.xOf(event)));
    } else if (event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
      this.pan(event.deltaX || event.deltaY);
    } else return;
    event.preventDefault();
  }

  /** @param {KeyboardEvent} event */
  onKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || !this.rows.length) return;
    const { rows, selected: lane } = this;
    const page = Math.floor(this.tree.clientHeight / this.rowHeight);
    const move = (/** @type {number} */ by) =>
      this.select(rows[clamp((lane ? rows.indexOf(lane) : -1) + by, 0, rows.length - 1)]);
    const isOpen = lane?.children.length && this.outline.isOpen(lane);
    const action = {
      ArrowDown: () => move(1),
      ArrowUp: () => move(-1),
      PageDown: () => move(page),
      PageUp: () => move(-page),
      Home: () => move(-Infinity),
      End: () => move(Infinity),
      ArrowRight: () => (event.shiftKey ? this.pan(80) : lane && !isOpen ? this.setOpen(lane, true) : move(1)),
      ArrowLeft: () => {
        if (event.shiftKey) this.pan(-80);
        else if (isOpen) this.setOpen(lane, false);
        else if (lane?.parent) this.select(lane.parent);
      },
      Enter: () => (lane ? byId("details").focus() : move(1)),
      Escape: () => this.select(null),
      "+": () => this.zoom(2),
      "=": () => this.zoom(2),
      "-": () => this.zoom(0.5),
      0: () => this.setView(0, 1),
      z: () => this.fit(lane),
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  }
}
