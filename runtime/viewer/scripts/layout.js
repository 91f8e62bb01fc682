// Arranges a session as a tree of lanes, each with its spans of time. It does not touch the page.
// Statuses and spans come from each event's `update`, which actors/log/projection.py makes.

const WORK = new Set(["model", "tool", "step"]);
const ENDED = new Set(["completed", "failed", "cancelled", "denied"]);
// A shorter time in a queue is only the commit of the request's event, and is not drawn.
const LEAST_QUEUE_SECONDS = 0.02;
const LEAST_IDLE_SECONDS = 0.1;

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

  /** A running branch is labelled with its run's status, such as "paused". */
  get statusLabel() {
    return this.status === "running" ? this.run.status : this.status;
  }
}

/** `time` and `seq` are those of the latest event, so the layout itself serves as a lane's `now`. */
class Layout {
  roots = [];
  runs = new Map();
  /** The stretches, as [from, to], in which nothing worked. */
  idle = [];
  /** The open spans, by their activity's id. */
  working = new Map();
  waiting = new Map();
  usage = noUsage();
  branches = 0;
  seq = 0;
  start = 0;
  time = 0;
  lastRun = null;

  get isIdle() {
    return this.lastRun?.status !== "running" || (!this.working.size && this.waiting.size > 0);
  }

  add(event) {
    if (event.seq <= this.seq) return;
    const { time, run_status: runStatus, transitions = [], ended = [], began = [], outcome, usage } = event.update;
    if (!this.seq) this.start = this.time = time;
    if (this.isIdle && time - this.time > LEAST_IDLE_SECONDS) this.idle.push([this.time, time]);
    [this.seq, this.time] = [event.seq, time];
    const lane = this.laneOf(event);
    lane.events.push(event);
    this.annotate(lane, event);
    if (runStatus) lane.setStatus(runStatus, this);
    for (const { branch, name, kind, after } of transitions) {
      Object.assign(this.branch(lane.run, branch), { type: kind, agent: name }).setStatus(after, this);
    }
    // If the whole lane failed, its line shows that, and its spans need not.
    for (const activity of ended) this.endSpan(activity, outcome === "failed" && lane.status !== "failed");
    for (const activity of began) this.beginSpan(this.branch(lane.run, activity.branch), activity, event);
    if (usage) this.spend(lane, usage);
  }

  laneOf(event) {
    if (event.run == null) {
      if (!this.published) this.roots.push((this.published = new Lane(null, "", "published", "events", this)));
      this.published.setStatus("completed", this);
      return this.published;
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
    if (event.update.outcome === "failed" || (event.kind === "run_suspended" && event.error)) lane.mark("failure", this);
    if (event.retrying || event.kind === "answer_rejected") lane.mark("retry", this);
    if (event.kind === "run_suspended") {
      for (const { branch } of event.update.ended ?? []) lane.suspended.push(this.branch(lane, branch));
    } else if (event.kind === "run_resumed") {
      lane.resumedSeq = event.seq;
      for (const each of [lane, ...lane.suspended.splice(0)]) each.mark("resume", this);
    } else if (event.kind === "agent_started") {
      Object.assign(lane, { index: event.index, after: event.after ?? [] });
      if (lane.events.length > 1) lane.mark(lane.status === "failed" ? "retry" : "resume", this);
      if (lane.status !== "failed" || lane.run.resumedSeq > lane.endSeq) return;
      const backoff = { id: "backoff", kind: "queue", label: "backing off", since: lane.end };
      this.beginSpan(lane, backoff, { seq: lane.endSeq });
      this.endSpan(backoff, false);
    }
  }

  beginSpan(lane, { id, kind, label, since }, event) {
    const span = { lane, kind, label, event, start: since, startSeq: event.seq, end: Infinity, endSeq: Infinity };
    lane.spans.push(span);
    (WORK.has(kind) ? this.working : this.waiting).set(id, span);
  }

  endSpan({ id, kind }, failed) {
    const open = WORK.has(kind) ? this.working : this.waiting;
    const span = Object.assign(open.get(id), { end: this.time, endSeq: this.seq, failed });
    open.delete(id);
    if (kind === "queue" && span.end - span.start < LEAST_QUEUE_SECONDS) {
      span.lane.spans.splice(span.lane.spans.lastIndexOf(span), 1);
    }
  }

  spend(lane, usage) {
    for (const key in this.usage) {
      this.usage[key] += usage[key];
      for (let each = lane; each; each = each.parent) each.usage[key] += usage[key];
    }
  }
}
