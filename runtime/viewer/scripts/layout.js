// Arranges a session as a tree of lanes, each with its spans of time. It does not touch the page.
// Statuses and spans come from each event's `update`, which actors/log/projection.py makes and page.py encodes.

const WORK = new Set(["model", "tool", "step"]);
const ENDED = new Set(["completed", "failed", "cancelled", "denied"]);
// A shorter time in a queue is only the commit of the request's event, and is not drawn.
const MIN_QUEUE_SECONDS = 0.02;
const MIN_IDLE_SECONDS = 0.1;

const noUsage = () => ({ input_tokens: 0, output_tokens: 0, cost: 0 });

/** A run or a branch. While it or one of its spans is open, `end` and `endSeq` are infinite. */
class Lane {
  children = [];
  events = [];
  spans = [];
  marks = [];
  usage = noUsage();
  hasFailure = false;

  constructor(parent, path, name, type, now) {
    Object.assign(this, { parent, path, name, type, start: now.time, startSeq: now.seq });
    this.run = parent?.run ?? this;
    this.depth = parent ? parent.depth + 1 : 0;
    this.setStatus("running", now);
    parent?.children.push(this);
  }

  mark(kind, now) {
    this.marks.push({ kind, time: now.time });
    this.hasFailure ||= kind === "failure";
  }

  setStatus(status, now) {
    this.status = status;
    [this.end, this.endSeq] = ENDED.has(status) ? [now.time, now.seq] : [Infinity, Infinity];
  }

  /** A running branch is labelled with its run's status, such as "paused" or "asleep". */
  get statusLabel() {
    if (this.status !== "running") return this.status;
    return this.run.asleep ? "asleep" : this.run.status;
  }
}

/** `time` and `seq` are those of the latest event, so the layout itself serves as a lane's `now`. */
class Layout {
  roots = [];
  runs = new Map();
  /** By name, the lanes for events that belong to no run. */
  others = new Map();
  /** The stretches, as [from, to], in which nothing worked. */
  idle = [];
  /** The open spans, by their lane's path and their id in it, and how many of them are work. */
  open = new Map();
  working = 0;
  usage = noUsage();
  branches = 0;
  /** How many events it holds, which is less than `seq` if the log has been trimmed. */
  size = 0;
  seq = 0;
  start = 0;
  time = 0;
  lastRun = null;

  get isIdle() {
    return this.lastRun?.status !== "running" || (!this.working && this.open.size > 0);
  }

  add(event) {
    if (event.seq <= this.seq) return;
    const { time = event.time ?? 0, run_status, outcome, transitions = [], ended = [], began = [] } = event.update;
    if (!this.seq) this.start = this.time = time;
    if (this.isIdle && time - this.time > MIN_IDLE_SECONDS) this.idle.push([this.time, time]);
    [this.seq, this.time] = [event.seq, time];
    const lane = this.laneOf(event);
    lane.events.push(event);
    this.size++;
    this.annotate(lane, event);
    if (run_status) lane.setStatus(run_status, this);
    if (run_status || event.kind === "run_slept") lane.asleep = !run_status;
    const laneAt = (branch) => (branch ? this.branch(lane.run, branch) : lane);
    for (const [branch, type, status] of transitions) Object.assign(laneAt(branch), { type }).setStatus(status, this);
    // If the whole lane failed, its line shows that, and its spans need not.
    const spanFailed = outcome === "failed" && lane.status !== "failed";
    for (const [branch, id] of ended) this.endSpan(laneAt(branch), id, spanFailed, event);
    for (const [branch, id, kind, label] of began) this.beginSpan(laneAt(branch), id, { kind, label, event });
    if (event.usage) this.spend(lane, event.usage);
  }

  laneOf(event) {
    if (event.run == null) {
      const name = event.kind === "trimmed" ? "trimmed" : "published";
      if (!this.others.has(name)) {
        this.others.set(name, new Lane(null, "", name, "events", this));
        this.roots.push(this.others.get(name));
      }
      this.others.get(name).setStatus("completed", this);
      return this.others.get(name);
    }
    if (!this.runs.has(event.run)) {
      const run = (this.lastRun = new Lane(null, "", `run ${this.runs.size + 1}`, "run", this));
      Object.assign(run, { lanes: new Map([["", run]]), topology: event.topology, suspended: [] });
      this.runs.set(event.run, run);
      this.roots.push(run);
    }
    return this.branch(this.runs.get(event.run), event.branch);
  }

  branch(run, path) {
    if (!run.lanes.has(path)) {
      const cut = path.lastIndexOf("/");
      const parent = this.branch(run, path.slice(0, Math.max(cut, 0)));
      run.lanes.set(path, new Lane(parent, path, path.slice(cut + 1), "", this));
      this.branches++;
    }
    return run.lanes.get(path);
  }

  /** Adds the marks for failures, retries and resumptions, and the span between two attempts. */
  annotate(lane, event) {
    const { outcome, ended = [] } = event.update;
    if (outcome === "failed" || (event.kind === "run_suspended" && event.error)) lane.mark("failure", this);
    if (event.retrying || ["answer_rejected", "discarded"].includes(event.kind)) lane.mark("retry", this);
    if (event.kind === "run_suspended") {
      for (const [branch] of ended) lane.suspended.push(this.branch(lane, branch));
    } else if (event.kind === "run_resumed") {
      lane.resumedSeq = event.seq;
      for (const each of [lane, ...lane.suspended.splice(0)]) each.mark("resume", this);
    } else if (event.kind === "agent_started") {
      Object.assign(lane, { agent: event.agent, index: event.index, after: event.after ?? [] });
      if (lane.events.length > 1) lane.mark(lane.status === "failed" ? "retry" : "resume", this);
      if (lane.status !== "failed" || lane.run.resumedSeq > lane.endSeq) return;
      this.beginSpan(lane, ":backoff", { kind: "queue", label: "backing off", start: lane.end, startSeq: lane.endSeq });
      this.endSpan(lane, ":backoff", false);
    }
  }

  beginSpan(lane, id, fields) {
    const span = { lane, start: this.time, startSeq: this.seq, end: Infinity, endSeq: Infinity, ...fields };
    lane.spans.push(span);
    this.open.set(lane.path + id, span);
    this.working += WORK.has(span.kind);
  }

  endSpan(lane, id, failed, event) {
    const span = Object.assign(this.open.get(lane.path + id), { end: this.time, endSeq: this.seq, failed });
    span.fired = event?.kind === "timer_fired";
    this.open.delete(lane.path + id);
    this.working -= WORK.has(span.kind);
    const isBrief = span.kind === "queue" && span.end - span.start < MIN_QUEUE_SECONDS;
    if (isBrief) lane.spans.splice(lane.spans.lastIndexOf(span), 1);
  }

  spend(lane, usage) {
    for (const key in this.usage) {
      this.usage[key] += usage[key] ?? 0;
      for (let each = lane; each; each = each.parent) each.usage[key] += usage[key] ?? 0;
    }
  }
}
