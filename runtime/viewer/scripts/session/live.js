// Follows one session on the server, across lost connections, restarts, and its deletion.

/** @import { LogEvent } from "../common/types.js" */
import { parameter, query } from "../common/address.js";
import {
  getTopologies,
  POLL_MS,
  pause,
  Refusal,
  readStream,
  reportConnection,
  request,
  serverTime,
  sessionPath,
} from "../common/api.js";
import { setHostsName } from "../common/person.js";
import { Commands } from "./commands.js";
import { Composer } from "./composer.js";
import { addControls } from "./decide.js";
import { SessionView } from "./session.js";

const TRANSCRIPT_MS = 60;
const TIMELINE_MS = 200;
/** While a run is stopped, only its clock moves. */
const STOPPED_MS = 1000;
const RETRY_MS = Math.min(POLL_MS, 1000);

export class LiveSession {
  /** The seq at which the log ended when the stream began. The transcript waits for it, and so shows no stale wait. */
  head = Infinity;
  isConnected = false;
  hasNews = false;
  drawnSeq = 0;
  drawnAt = 0;
  /** That of the last event, by which the server tells this log from a later one of the same id. */
  time = 0;

  /** @param {string} session @param {AbortSignal} signal */
  constructor(session, signal) {
    this.session = session;
    this.signal = signal;
    this.view = this.newView();
    const layout = () => this.view.layout;
    this.commands = new Commands(session, layout);
    this.composer = new Composer(session, parameter("topology"), layout, () => {
      this.view.transcript.follows = true;
    });
    const timers = [
      setInterval(() => this.drawTranscript(), TRANSCRIPT_MS),
      setInterval(() => this.drawTheRest(), TIMELINE_MS),
    ];
    signal.addEventListener("abort", () => timers.forEach(clearInterval));
  }

  /** @returns {SessionView} */
  newView() {
    this.drawnSeq = 0;
    return new SessionView(this.session, { decide: addControls, retry: (run) => this.commands.retry(run) });
  }

  drawTranscript() {
    if (!this.hasNews || this.view.layout.seq < this.head) return;
    this.hasNews = false;
    this.composer.update(); // First, since it takes room from the transcript.
    this.view.transcript.update();
  }

  drawTheRest() {
    const { view, commands } = this;
    const { seq, lastRun } = view.layout;
    commands.update();
    if (seq >= this.head) this.composer.update();
    const isDue = lastRun?.statusLabel === "running" || performance.now() - this.drawnAt >= STOPPED_MS;
    if (seq === this.drawnSeq && !(this.isConnected && lastRun?.isOpen && isDue)) return;
    [this.drawnSeq, this.drawnAt] = [seq, performance.now()];
    view.refresh(this.isConnected ? serverTime() : 0, commands.isPausing);
  }

  async follow() {
    while (!this.signal.aborted) {
      // A browser has six connections to a server. If hidden tabs kept theirs, a click on Approve could hang.
      if (document.hidden || !(await this.connect())) await pause(RETRY_MS);
    }
  }

  /** Reads one stream to its end. Returns whether that was because the log has been replaced. */
  async connect() {
    const hidden = new AbortController();
    const signal = AbortSignal.any([this.signal, hidden.signal]);
    document.addEventListener("visibilitychange", () => hidden.abort(), { signal });
    const { seq: after } = this.view.layout;
    const asked = query({ after, time: after && this.time, tokens: "true", new: parameter("topology") && "true" });
    try {
      const response = await request(`${sessionPath(this.session, "timeline/stream")}?${asked}`, { signal });
      this.composer.topologies = await getTopologies(signal).catch(() => []); // They only add to the choices.
      this.head = Number(response.headers.get("Tellask-Events"));
      this.view.transcript.streams.restart(this.head);
      this.isConnected = this.hasNews = true;
      setHostsName(decodeURIComponent(response.headers.get("Tellask-User") ?? ""));
      reportConnection();
      await readStream(response, (event) => signal.aborted || this.receive(event));
    } catch (error) {
      if (signal.aborted) return false;
      if (error instanceof Refusal && error.status === 404 && after) this.view = this.newView();
      reportConnection(error);
    } finally {
      hidden.abort();
      this.isConnected = false;
    }
    return this.view.layout.seq < after;
  }

  /** @param {LogEvent} event */
  receive(event) {
    const { layout, transcript } = this.view;
    this.hasNews = true;
    if (event.kind === "token" || event.kind === "reasoning_token")
      return transcript.streams.add(layout.lastRun, event);
    // After a gap, what lay between has been trimmed, and with it perhaps the end of a run that is shown.
    if (event.kind === "replaced" || (layout.seq && event.seq > layout.seq + 1)) this.view = this.newView();
    if (event.kind === "replaced") return;
    this.view.layout.add(event);
    this.time = event.time ?? 0;
  }
}
