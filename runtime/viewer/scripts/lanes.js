// The scrolling tree of lanes, and its mouse and keys. Only the rows in sight are elements.

const SPARE_ROWS = 4;
const MIN_VIEW_WIDTH = 1e-6;

class Lanes {
  tree = byId("lanes");
  rows = [];
  elements = new Map();
  selected = null;
  /** The times at the view's edges, which stay put while a live run grows. Null shows everything. */
  zoomed = null;

  /** `onSelect(lane, span)` is called for each selection, and with no lane when the selection is cleared. */
  constructor(onSelect) {
    this.onSelect = onSelect;
    this.tree.addEventListener("scroll", () => this.draw());
    this.tree.addEventListener("keydown", (event) => this.onKey(event));
    this.tree.addEventListener("click", (event) => this.onClick(event));
    this.tree.addEventListener("dblclick", (event) => event.target.matches(".twist") || this.fit(this.selected));
    this.tree.addEventListener("wheel", (event) => this.onWheel(event), { passive: false });
    this.tree.addEventListener("pointerdown", (event) => (this.drag = { x: event.clientX, moved: false }));
    this.tree.addEventListener("pointermove", (event) => this.onMove(event));
    new ResizeObserver(() => this.draw()).observe(this.tree);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.draw());
  }

  show(outline, scale, critical) {
    Object.assign(this, { outline, scale, critical, rows: outline.rows() });
    byId("rows").style.height = `${this.rows.length * ROW}px`;
    this.draw();
  }

  get view() {
    const { zoomed, scale } = this;
    return zoomed ? { from: scale.place(zoomed.from), to: scale.place(zoomed.to) } : { from: 0, to: 1 };
  }

  setView(from, width) {
    from = clamp(from, 0, 1 - width);
    const times = { from: this.scale.time(from), to: this.scale.time(from + width) };
    if (times.to > times.from) this.zoomed = width >= 1 ? null : times;
    this.draw();
  }

  zoom(factor, around = (this.view.from + this.view.to) / 2) {
    const { from, to } = this.view;
    const width = clamp((to - from) / factor, MIN_VIEW_WIDTH, 1);
    this.setView(around - ((around - from) * width) / (to - from), width);
  }

  pan(pixels) {
    const { from, to } = this.view;
    this.setView(from + (pixels / this.painter.pixels) * (to - from), to - from);
  }

  fit(lane) {
    if (!lane) return;
    const [from, to] = [this.scale.place(lane.start), this.scale.place(lane.end)];
    const width = clamp((to - from) * 1.1, MIN_VIEW_WIDTH, 1);
    this.setView((from + to - width) / 2, width);
  }

  draw() {
    const { clientWidth: width, clientHeight: height, scrollTop } = this.tree;
    if (!this.scale || !width) return;
    const labels = Math.round(clamp(width * 0.33, 150, 380));
    this.tree.style.setProperty("--labels", `${labels}px`);
    const { scale, view, critical } = this;
    this.painter = new Painter(byId("canvas"), { width, height: height + AXIS, labels, scale, view, critical });
    this.painter.axis();
    const first = Math.max(0, Math.floor(scrollTop / ROW) - SPARE_ROWS);
    const visible = new Set(this.rows.slice(first, Math.ceil((scrollTop + height) / ROW) + SPARE_ROWS));
    for (const [lane, row] of this.elements) {
      if (visible.has(lane)) continue;
      row.remove();
      this.elements.delete(lane);
    }
    let top = first * ROW;
    let previous = null;
    for (const lane of visible) {
      // A row that stays is never moved, since that would swallow a click in progress.
      if (!this.elements.has(lane)) {
        this.elements.set(lane, this.newRow(lane));
        previous ? previous.after(this.elements.get(lane)) : byId("rows").prepend(this.elements.get(lane));
      }
      this.updateRow((previous = this.elements.get(lane)), lane, top);
      this.painter.lane(lane, AXIS + top - scrollTop, !this.outline.isOpen(lane));
      top += ROW;
    }
    this.tree.setAttribute("aria-activedescendant", this.elements.get(this.selected)?.id ?? "");
  }

  newRow(lane) {
    const parts = ["twist", "name", "type", "took"].map((className) => el("span", { className }));
    const label = el("div", { className: "label", title: lane.path }, ...parts);
    label.style.paddingLeft = `${6 + Math.min(lane.depth, 12) * 12}px`;
    setText(parts[1], lane.name);
    const id = `lane-${lane.startSeq}-${lane.depth}`;
    return el("div", { id, lane, role: "treeitem", ariaLevel: lane.depth + 1 }, label);
  }

  updateRow(row, lane, top) {
    const [, , type, took] = row.firstChild.children;
    const { statusLabel, children } = lane;
    row.className = `row ${statusLabel}${this.critical.has(lane) ? " critical" : ""}`;
    row.style.top = `${top}px`;
    row.ariaSelected = lane === this.selected;
    row.ariaExpanded = children.length ? this.outline.isOpen(lane) : null;
    const items = TRAITS[lane.type]?.per_item ? ` of ${children.length.toLocaleString("en")}` : "";
    setText(type, withDots(lane.topology ?? lane.type + items, statusLabel !== "completed" && statusLabel));
    setText(took, duration(Math.min(lane.end, this.scale.now) - lane.start));
  }

  select(lane, span) {
    this.selected = lane;
    const top = this.rows.indexOf(lane) * ROW;
    const { scrollTop, clientHeight } = this.tree;
    if (top >= 0) this.tree.scrollTop = Math.max(Math.min(scrollTop, top), top + ROW - clientHeight);
    this.onSelect(lane, span);
    this.draw();
  }

  setOpen(lane, open) {
    this.outline.chosen.set(lane, open);
    this.show(this.outline, this.scale, this.critical);
  }

  xOf(event) {
    return event.clientX - this.tree.getBoundingClientRect().left;
  }

  spanAt(lane, event) {
    const [x, painter] = [this.xOf(event), this.painter];
    if (x < painter.labels) return undefined;
    return lane.spans.findLast((span) => painter.x(span.start) - 2 <= x && x <= painter.x(span.end) + 2);
  }

  onClick(event) {
    const lane = event.target.closest(".row")?.lane;
    if (!lane || this.drag?.moved) return;
    if (event.target.matches(".twist") && lane.children.length) this.setOpen(lane, !this.outline.isOpen(lane));
    else this.select(lane, this.spanAt(lane, event));
  }

  onMove(event) {
    const { drag } = this;
    if (drag && event.buttons === 1 && (drag.moved || Math.abs(event.clientX - drag.x) > 4)) {
      this.pan(drag.x - event.clientX);
      this.drag = { x: event.clientX, moved: true };
    }
    const row = event.target.closest(".row");
    if (!row) return;
    const span = this.spanAt(row.lane, event);
    row.title = span ? withDots(inert(span.label), duration(Math.min(span.end, this.scale.now) - span.start)) : "";
  }

  onWheel(event) {
    if (event.ctrlKey || event.metaKey) {
      this.zoom(Math.exp(-clamp(event.deltaY, -40, 40) / 100), this.painter.placeAt(this.xOf(event)));
    } else if (event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
      this.pan(event.deltaX || event.deltaY);
    } else return;
    event.preventDefault();
  }

  onKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || !this.rows.length) return;
    const { rows, selected: lane } = this;
    const page = Math.floor(this.tree.clientHeight / ROW);
    const move = (by) => this.select(rows[clamp(rows.indexOf(lane) + by, 0, rows.length - 1)]);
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
