// One session, saved or live: its heading, its transcript and its timeline. A narrow window has a tab for each of those
// two.

/** @import { Host } from "./turn.js" */
import { parameter, remember } from "../common/address.js";
import { byId, setNotice, setText, setTitle } from "../common/dom.js";
import { count, duration, number, usageText, withDots } from "../common/format.js";
import { Layout } from "../timeline/layout.js";
import { Timeline } from "../timeline/timeline.js";
import { statusOf } from "./failures.js";
import { Transcript } from "./transcript.js";

const timeline = new Timeline();

export class SessionView {
  layout = new Layout();

  /** @param {string} session @param {Pick<Host, "decide" | "retry">} controls */
  constructor(session, controls = {}) {
    this.transcript = new Transcript(this.layout.runs, {
      ...controls,
      session,
      reveal: (lane) => {
        this.showTab("timeline");
        timeline.reveal(lane);
      },
      rank: (run, order) => {
        this.showTab("timeline");
        timeline.rank(run, order);
      },
    });
    timeline.open(this.layout);
    setTitle(session);
    setText(byId("title"), session);
    byId("session").hidden = false;
    for (const id of ["no-runs", "earlier", "below"]) byId(id).hidden = true;
    byId("tab-runs").onclick = () => this.showTab("");
    byId("tab-timeline").onclick = () => this.showTab("timeline");
    this.showTab(parameter("tab"));
    this.refresh();
  }

  /** @param {string} tab */
  showTab(tab) {
    if (tab !== parameter("tab")) remember({ tab });
    byId("session").classList.toggle("on-timeline", tab === "timeline");
    byId("tab-runs").ariaPressed = `${tab !== "timeline"}`;
    byId("tab-timeline").ariaPressed = `${tab === "timeline"}`;
    if (this.transcript.turns.size) this.transcript.update();
  }

  /** @param {number} time The server's, up to which an unfinished run is drawn. @param {boolean} isPausing */
  refresh(time = 0, isPausing = false) {
    const { runs, lastRun, branches, seq, size, start, usage } = this.layout;
    const now = Math.max(lastRun?.isOpen ? time : 0, this.layout.time);
    timeline.refresh(now);
    const status = isPausing ? { color: "paused", text: "pausing" } : lastRun && statusOf(lastRun);
    setNotice(byId("status"), status?.text ?? "");
    byId("status").className = `badge ${status?.color}`;
    const totals = [count(runs.size, "run"), count(branches, "branch", "branches"), count(size, "event")];
    if (seq > size) totals.push(`${number(seq - size)} trimmed`);
    setText(byId("totals"), seq ? withDots(...totals, duration(now - start), usageText(usage)) : "");
  }
}
