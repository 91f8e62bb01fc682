// The fold of a session's events into a tree of lanes, each with its spans of time. It does not touch the page.

const WORK = new Set(["model", "tool", "step"]);
const OUTSIDE = new Set(["approval", "message"]);
const ENDED = new Set(["completed", "failed", "cancelled", "denied"]);
const TOOL_STATUS = { ok: "completed", cancelled: "cancelled", denied: "denied" };
// The log has no event for a permit, so queueing is the time from being ready to the request. Less is only a commit.
const LEAST_QUEUE_SECONDS = 0.02;
const LEAST_IDLE_SECONDS = 0.1;

/** A run or a branch. While it or one of its spans is open, `end` and `endSeq` are infinite. */
class Lane {
  children = [];
  events = [];
  spans = [];
  marks = [];
  open = new Map();
  usage = { input_tokens: 0, output_tokens: 0, cost: 0 };
  status = "running";
  end = Infinity;
  endSeq = Infinity;
  hasFailure = false;
  unanswered = 0;

  constructor(parent, path, name, type, event) {
    Object.assign(this, { parent, path, name, type, start: event.time, startSeq: event.seq });
    this.run = parent?.run ?? this;
    this.depth = parent ? parent.depth + 1 : 0;
    parent?.children.push(this);
  }

  mark(kind, event) {
    this.marks.push({ kind, time: event.time });
    this.hasFailure ||= kind === "failure";
  }

  finish(status, event) {
    Object.assign(this, { status, end: event.time, endSeq: event.seq });
    if (status === "failed") this.mark("failure", event);
  }

  reopen() {
    Object.assign(this, { status: "running", end: Infinity, endSeq: Infinity });
  }

  /** Its status, also counting what holds it up. */
  get standing() {
    if (ENDED.has(this.status)) return this.status;
    for (const span of this.open.values()) if (OUTSIDE.has(span.kind)) return "waiting";
    return this.run.status;
  }
}

class Fold {
  roots = [];
  runs = new Map();
  /** The stretches, as [from, to], in which nothing worked. */
  idle = [];
  /** The open spans. */
  working = new Set();
  waiting = new Set();
  usage = { input_tokens: 0, output_tokens: 0, cost: 0 };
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
    event.time = Math.max(event.time ?? 0, this.time); // A clock can be set back, or be another machine's.
    if (!this.seq) this.start = this.time = event.time;
    const cutOff = event.kind === "run_suspended" && event.error?.type === "CutOff";
    if ((this.isIdle || cutOff) && event.time - this.time > LEAST_IDLE_SECONDS) this.idle.push([this.time, event.time]);
    const lane = this.laneOf(event);
    lane.events.push(event);
    // That a run was cut off is logged only when it is next touched, which may be days after its last work.
    this.apply(lane, cutOff ? { ...event, time: this.time } : event);
    if (event.usage) this.spend(lane, event.usage);
    this.seq = event.seq;
    this.time = event.time;
  }

  laneOf(event) {
    if (event.run == null) {
      if (!this.published) this.roots.push((this.published = new Lane(null, "", "published", "events", event)));
      this.published.finish("completed", event);
      return this.published;
    }
    let run = this.runs.get(event.run);
    if (!run) {
      run = this.lastRun = new Lane(null, "", `run ${this.runs.size + 1}`, "run", event);
      Object.assign(run, { lanes: new Map([["", run]]), approvals: new Map(), topology: event.topology });
      this.runs.set(event.run, run);
      this.roots.push(run);
    }
    return (event.kind === "approval_decided" && run.approvals.get(event.id)) || this.branch(run, event.branch, event);
  }

  branch(run, path, event) {
    let lane = run.lanes.get(path);
    if (!lane) {
      const cut = path.lastIndexOf("/");
      const parent = this.branch(run, path.slice(0, Math.max(cut, 0)), event);
      lane = new Lane(parent, path, path.slice(cut + 1), "tool", event);
      lane.agent = parent.agent;
      run.lanes.set(path, lane);
      this.branches++;
    }
    return lane;
  }

  apply(lane, event) {
    switch (event.kind) {
      case "run_suspended":
        lane.status = event.status;
        lane.stalled = [...this.working, ...this.waiting].filter((span) => !OUTSIDE.has(span.kind));
        for (const span of lane.stalled) this.close(span.lane, span.key, event);
        if (event.error) lane.mark("failure", event);
        break;
      case "run_resumed":
        lane.reopen();
        lane.resumedSeq = event.seq;
        lane.mark("resume", event);
        for (const span of lane.stalled?.splice(0) ?? []) {
          span.lane.mark("resume", event);
          if (span.lane.type === "llm") this.queue(span.lane, event);
        }
        break;
      case "run_finished":
        for (const span of [...this.working, ...this.waiting]) this.close(span.lane, span.key, event);
        lane.finish(event.status, event);
        break;
      case "agent_started":
        if (lane.events.length > 1) this.again(lane, event);
        Object.assign(lane, { type: event.type, agent: event.agent, index: event.index, after: event.after ?? [] });
        break;
      case "agent_finished":
        this.closeAll(lane, event);
        lane.finish(event.status, event);
        break;
      case "model_called":
        this.close(lane, "queue", event);
        this.begin(lane, "model", "model", event.model, event);
        break;
      case "model_replied":
        this.close(lane, "model", event);
        lane.unanswered = event.content.filter((part) => part.type === "tool_call").length;
        break;
      case "model_failed":
        this.close(lane, "model", event, event.error.type !== "Cancelled");
        if (event.retrying) {
          lane.mark("retry", event);
          this.queue(lane, event, "backing off");
        }
        break;
      case "answer_rejected":
        lane.mark("retry", event);
        this.queue(lane, event);
        break;
      case "prompted":
      case "nudged":
      case "truncated":
      case "summarized":
        this.close(lane, "model", event);
        this.queue(lane, event);
        break;
      case "handed_off":
        this.close(lane, "queue", event);
        break;
      case "step_started":
        this.begin(lane, `step ${event.ordinal}`, "step", event.name, event);
        break;
      case "step_finished":
        this.close(lane, `step ${event.ordinal}`, event, Boolean(event.error));
        break;
      case "tool_called":
        lane.reopen();
        this.begin(lane, "tool", "tool", event.tool, event);
        break;
      case "tool_returned":
        if (lane.type === "tool") {
          this.closeAll(lane, event);
          lane.finish(TOOL_STATUS[event.status] ?? "failed", event);
        }
        if (event.status !== "cancelled" && --lane.parent.unanswered === 0) this.queue(lane.parent, event);
        break;
      case "approval_requested":
        lane.reopen();
        lane.run.approvals.set(event.id, lane);
        this.begin(lane, "approval", "approval", "approval", event);
        break;
      case "approval_decided":
        this.close(lane, "approval", event);
        break;
      case "message_awaited":
        this.begin(lane, `message ${event.ordinal}`, "message", "message", event);
        break;
      case "message_received":
        this.close(lane, `message ${event.ordinal}`, event);
        break;
    }
  }

  again(lane, event) {
    if (lane.status === "failed" && !(lane.run.resumedSeq > lane.endSeq)) {
      this.queue(lane, { ...event, time: lane.end, seq: lane.endSeq }, "backing off");
      this.close(lane, "queue", event);
    }
    lane.mark(lane.status === "failed" ? "retry" : "resume", event);
    lane.reopen();
    if (lane.type === "llm" && lane.unanswered <= 0) this.queue(lane, event);
  }

  queue(lane, event, label = "queued") {
    this.begin(lane, "queue", "queue", label, event);
  }

  begin(lane, key, kind, label, event) {
    if (lane.open.has(key)) return;
    const { time: start, seq: startSeq } = event;
    const span = { lane, key, kind, label, event, start, startSeq, end: Infinity, endSeq: Infinity, failed: false };
    lane.open.set(key, span);
    lane.spans.push(span);
    (WORK.has(kind) ? this.working : this.waiting).add(span);
  }

  close(lane, key, event, failed = false) {
    if (failed) lane.mark("failure", event);
    const span = lane.open.get(key);
    if (!span) return;
    Object.assign(span, { end: event.time, endSeq: event.seq, failed });
    lane.open.delete(key);
    (WORK.has(span.kind) ? this.working : this.waiting).delete(span);
    if (span.kind === "queue" && span.end - span.start < LEAST_QUEUE_SECONDS) {
      lane.spans.splice(lane.spans.lastIndexOf(span), 1);
    }
  }

  closeAll(lane, event) {
    for (const key of lane.open.keys()) this.close(lane, key, event);
  }

  spend(lane, usage) {
    for (const key in this.usage) {
      this.usage[key] += usage[key] ?? 0;
      for (let each = lane; each; each = each.parent) each.usage[key] += usage[key] ?? 0;
    }
  }
}
