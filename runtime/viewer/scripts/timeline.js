// Puts one session's fold, toolbar, lanes and details together.

class Timeline {
  details = new Details(() => {
    this.lanes.select(null);
    this.lanes.tree.focus();
  });
  lanes = new Lanes((lane, span) => this.details.open(lane, span));

  constructor() {
    const setAll = (open) => () => {
      this.outline.setAll(open);
      this.refresh();
    };
    byId("expand").onclick = setAll(true);
    byId("collapse").onclick = setAll(false);
    byId("zoom-in").onclick = () => this.lanes.zoom(2);
    byId("zoom-out").onclick = () => this.lanes.zoom(0.5);
    byId("zoom-fit").onclick = () => this.lanes.look(0, 1);
    byId("shorten").onchange = () => this.refresh();
    byId("find").oninput = byId("filter").onchange = () => {
      this.outline.chosen.clear();
      this.lanes.tree.scrollTop = 0;
      this.refresh();
    };
  }

  /** Start over, with no events. */
  open(session) {
    this.fold = new Fold();
    this.outline = new Outline(this.fold);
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
    const { fold, outline } = this;
    if (this.criticalAt !== fold.seq) [this.critical, this.criticalAt] = [criticalPath(fold), fold.seq];
    const status = fold.lastRun?.status;
    const now = status && !ENDED.has(status) ? Math.max(this.now, fold.time) : fold.time;
    outline.wanted = this.wanted();
    this.lanes.show(outline, new Scale(fold, now, byId("shorten").checked), this.critical);
    this.details.update();
    setText(byId("found"), outline.wanted ? `${outline.found.toLocaleString("en")} found` : "");
    setNotice("status", status ?? "");
    byId("status").className = `badge ${status}`;
    const totals = [count(fold.runs.size, "run"), count(fold.branches, "branch", "branches"), count(fold.seq, "event")];
    setText(byId("totals"), fold.seq ? dotted(...totals, duration(now - fold.start), spent(fold.usage)) : "");
  }

  wanted() {
    const text = byId("find").value.trim().toLowerCase();
    const test = {
      critical: (lane) => this.critical.has(lane),
      failures: (lane) => lane.hasFailure,
      waiting: (lane) => lane.open.size > 0 && lane.standing === "waiting",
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
