// Arranges a session as a tree of lanes. It does not touch the page, and it decides no status.
// Statuses and spans come from each event's `update`, which actors/log/folds/projection.py makes and page.py encodes.

/** @import { Span } from "./lane.js" */
/** @import { LogEvent, Usage } from "../common/types.js" */
import { Lane, noUsage, Run, WORK } from "./lane.js";

// A shorter time in a queue is only the commit of the request's event, and is not drawn.
const MIN_QUEUE_SECONDS = 0.02;
const MIN_IDLE_SECONDS = 0.1;
const USAGE_KEYS = /** @type {const} */ (["input_tokens", "output_tokens", "cost"]);

/** @param {LogEvent} reply */
export const replyText = (reply) =>
  reply.content.map((/** @type {any} */ part) => (part.type === "text" ? part.text : "")).join("");

/** `time` and `seq` are those of the latest event, so the layout itself serves as a lane's `now`. */
export class Layout {
  /** @type {Run[]} */ roots = [];
  /**
   * By id.
   * @type {Map<string, Run>}
   */
  runs = new Map();
  /**
   * By name, the lanes for events that belong to no run.
   * @type {Map<string, Run>}
   */
  others = new Map();
  /**
   * The stretches in which nothing worked.
   * @type {[from: number, to: number][]}
   */
  idle = [];
  /**
   * The open spans, by their lane's path and their id in it.
   * @type {Map<string, Span>}
   */
  open = new Map();
  /** How many of those are work. */
  working = 0;
  usage = noUsage();
  branches = 0;
  /** How many events it holds, which is less than `seq` if the log has been trimmed. */
  size = 0;
  seq = 0;
  start = 0;
  time = 0;
  /** @type {Run | null} */ lastRun = null;

  /**
   * The last run's `run_started`.
   * @returns {Record<string, any>}
   */
  get started() {
    return this.lastRun?.started ?? {};
  }

  get isIdle() {
    return this.lastRun?.status !== "running" || (!this.working && this.open.size > 0);
  }

  /** @param {LogEvent} event */
  add(event) {
    if (event.seq <= this.seq) return;
    const { time = event.time ?? 0, run_status, outcome, transitions = [], ended = [], began = [] } = event.update;
    if (!this.seq) this.start = this.time = time;
    if (this.isIdle && time - this.time > MIN_IDLE_SECONDS) this.idle.push([this.time, time]);
    [this.seq, this.time] = [event.seq, time];
    const lane = this.laneOf(event);
    const { run } = lane;
    lane.events.push(event);
    this.size++;
    this.annotate(lane, event);
    this.noteDialogue(lane, event);
    if (run_status || event.kind === "run_slept") {
      run.asleep = !run_status;
      run.setStatus(run_status ?? "running", this);
      run.stop = run.status === "running" ? null : event;
    }
    const laneAt = (/** @type {string | null} */ branch) => (branch ? this.branch(run, branch) : lane);
    for (const [branch, type, status] of transitions) Object.assign(laneAt(branch), { type }).setStatus(status, this);
    // If the whole lane failed, its line shows that, and its spans need not.
    const spanFailed = outcome === "failed" && lane.status !== "failed";
    for (const [branch, id] of ended) this.endSpan(laneAt(branch), id, spanFailed, event);
    for (const [branch, id, kind, label] of began) this.beginSpan(laneAt(branch), id, kind, label, event);
    if (event.usage) this.spend(lane, event.usage);
  }

  /** @param {LogEvent} event */
  laneOf(event) {
    const name = event.kind === "trimmed" ? "trimmed" : "published";
    const [roots, key] = event.run == null ? [this.others, name] : [this.runs, event.run];
    let run = roots.get(key);
    if (!run) {
      if (event.run == null) run = new Run(name, "events", event, this);
      else run = this.lastRun = new Run(`run ${this.runs.size + 1}`, "run", event, this);
      run.setStatus("running", this);
      roots.set(key, run);
      this.roots.push(run);
    }
    if (event.run == null) run.setStatus("completed", this);
    return this.branch(run, event.branch);
  }

  /** @param {Run} run @param {string} path @returns {Lane} */
  branch(run, path) {
    let lane = run.lanes.get(path);
    if (!lane) {
      const cut = path.lastIndexOf("/");
      lane = new Lane(this.branch(run, path.slice(0, Math.max(cut, 0))), path, path.slice(cut + 1), "", this);
      lane.setStatus("running", this);
      run.lanes.set(path, lane);
      this.branches++;
    }
    return lane;
  }

  /**
   * Adds the marks for failures, retries and resumptions, and the span between two attempts.
   * @param {Lane} lane
   * @param {LogEvent} event
   */
  annotate(lane, event) {
    const { outcome, ended = [] } = event.update;
    const { run } = lane;
    if (outcome === "failed" || (event.kind === "run_suspended" && event.error)) lane.mark("failure", this);
    if (event.retrying || ["answer_rejected", "discarded"].includes(event.kind)) lane.mark("retry", this);
    if (event.kind === "run_suspended") {
      for (const [branch] of ended) run.suspended.push(this.branch(run, branch ?? ""));
    } else if (event.kind === "run_resumed") {
      run.resumedSeq = event.seq;
      for (const each of [run, ...run.suspended.splice(0)]) each.mark("resume", this);
    } else if (event.kind === "agent_started") {
      Object.assign(lane, { agent: event.agent, index: event.index, after: event.after ?? [] });
      if (lane.events.length > 1) lane.mark(lane.status === "failed" ? "retry" : "resume", this);
      if (lane.status !== "failed" || run.resumedSeq > lane.endSeq) return;
      const span = this.beginSpan(lane, ":backoff", "queue", "backing off", event);
      Object.assign(span, { start: lane.end, startSeq: lane.endSeq });
      this.endSpan(lane, ":backoff", false, event);
    }
  }

  /** @param {Lane} lane @param {LogEvent} event */
  noteDialogue(lane, event) {
    if (event.kind === "emitted") lane.said = event.data;
    else if (event.kind === "model_replied") lane.said = replyText(event) || null;
    else if (event.kind === "message_received") lane.said = null;
    else if (event.kind === "message_sent" && !event.branch) lane.run.dialogue.push(event);
  }

  /** @param {Lane} lane @param {string} id @param {string} kind @param {string} label @param {LogEvent} opening */
  beginSpan(lane, id, kind, label, opening) {
    // A tool that a front end runs is a wait here, and no work of ours.
    if (opening.kind === "approval_requested") kind = "approval";
    /** @type {Span} */
    const span = { lane, kind, label, opening, start: this.time, startSeq: this.seq, end: Infinity, endSeq: Infinity };
    if (kind === "approval" || kind === "message") {
      span.said = (kind === "approval" ? lane.parent : lane)?.said;
      lane.run.dialogue.push(span);
    }
    lane.spans.push(span);
    this.open.set(lane.path + id, span);
    this.countSpan(span, 1);
    return span;
  }

  /** @param {Lane} lane @param {string} id @param {boolean} failed @param {LogEvent} closing */
  endSpan(lane, id, failed, closing) {
    const span = this.open.get(lane.path + id);
    if (!span) return;
    Object.assign(span, { end: this.time, endSeq: this.seq, failed, closing });
    this.open.delete(lane.path + id);
    this.countSpan(span, -1);
    const isBrief = span.kind === "queue" && span.end - span.start < MIN_QUEUE_SECONDS;
    if (isBrief) lane.spans.splice(lane.spans.lastIndexOf(span), 1);
  }

  /** @param {Span} span @param {number} change */
  countSpan({ lane, kind }, change) {
    if (WORK.has(kind)) this.working += change;
    // A tool that waits, as for an entity's answer, is inside its span of work and still does none.
    if (kind !== "tool") lane.open[WORK.has(kind) ? "work" : "waits"] += change;
    lane.checkWork(this.time);
  }

  /** @param {Lane} lane @param {Partial<Usage>} usage */
  spend(lane, usage) {
    for (const key of USAGE_KEYS) {
      this.usage[key] += usage[key] ?? 0;
      for (let each = /** @type {Lane | null} */ (lane); each; each = each.parent) each.usage[key] += usage[key] ?? 0;
    }
  }
}
