// Puts one session's layout, toolbar, lanes and details together.

class Timeline {
  details = new Details(() => {
    this.lanes.select(null);
    this.lanes.tree.focus();
  });
  lanes = new Lanes((lane, span) => this.details.open(lane, span));

  constructor() {
    byId("expand").onclick = () => this.resetOutline(true);
    byId("collapse").onclick = () => this.resetOutline(false);
    byId("zoom-in").onclick = () => this.lanes.zoom(2);
    byId("zoom-out").onclick = () => this.lanes.zoom(0.5);
    byId("zoom-fit").onclick = () => this.lanes.setView(0, 1);
    byId("shorten").onchange = () => this.refresh();
    byId("find").oninput = byId("filter").onchange = () => {
      this.lanes.tree.scrollTop = 0;
      this.resetOutline(this.outline.allOpen);
    };
  }

  resetOutline(allOpen) {
    this.outline.chosen.clear();
    this.outline.allOpen = allOpen;
    this.refresh();
  }

  /** Start over, with no events. */
  open(session) {
    this.layout = new Layout();
    this.outline = new Outline(this.layout);
    this.criticalAt = -1;
    this.now = 0;
    this.lanes.zoomed = null;
    this.lanes.select(null);
    byId("find").value = "";
    byId("filter").value = "all";
    byId("timeline").hidden = false;
    setTitle(session);
    this.refresh();
  }

  refresh() {
    const { layout, outline } = this;
    if (this.criticalAt !== layout.seq) [this.critical, this.criticalAt] = [criticalPath(layout), layout.seq];
    const status = layout.lastRun?.status;
    const now = status && !ENDED.has(status) ? Math.max(this.now, layout.time) : layout.time;
    outline.wanted = this.wanted();
    this.lanes.show(outline, new Scale(layout, now, byId("shorten").checked), this.critical);
    this.details.update();
    setText(byId("found"), outline.wanted ? `${outline.found.toLocaleString("en")} found` : "");
    const label = layout.lastRun?.statusLabel;
    setNotice("status", label ?? "");
    byId("status").className = `badge ${label}`;
    const { runs, branches, seq, size, start, usage } = layout;
    const totals = [count(runs.size, "run"), count(branches, "branch", "branches"), count(size, "event")];
    if (seq > size) totals.push(`${(seq - size).toLocaleString("en")} trimmed`);
    setText(byId("totals"), seq ? withDots(...totals, duration(now - start), usageText(usage)) : "");
  }

  wanted() {
    const text = byId("find").value.trim().toLowerCase();
    const test = {
      critical: (lane) => this.critical.has(lane),
      failures: (lane) => lane.hasFailure,
      waiting: (lane) => lane.status === "waiting",
    }[byId("filter").value];
    if (!text && !test) return null;
    return (lane) => lane.path !== "" && (!test || test(lane)) && lane.path.toLowerCase().includes(text);
  }
}

function setTitle(text) {
  setText(byId("title"), text);
  document.title = `${inert(text)} · tellask`;
}

const timeline = new Timeline();
