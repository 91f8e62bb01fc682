// A lane is a run or a branch, with its events and its spans of time.

/** @import { LogEvent, Usage } from "../common/types.js" */

/**
 * Something that a lane does or waits for. While it is open, `end` and `endSeq` are infinite.
 * @typedef {object} Span
 * @property {Lane} lane
 * @property {string} kind
 * @property {string} label
 * @property {number} start
 * @property {number} end
 * @property {number} startSeq
 * @property {number} endSeq
 * @property {LogEvent} opening
 * @property {LogEvent} [closing]
 * @property {boolean} [failed]
 * @property {unknown} [said] For a wait, what the agent had said just before.
 */

/** @typedef {{ time: number, seq: number }} Moment */
/** @typedef {{ kind: "failure" | "retry" | "resume", time: number }} Mark */

export const WORK = new Set(["model", "tool", "step"]);
export const ENDED = new Set(["completed", "failed", "cancelled", "denied"]);

/** @returns {Usage} */
export const noUsage = () => ({ input_tokens: 0, output_tokens: 0, cost: 0 });

/** While it is open, `end` and `endSeq` are infinite. */
export class Lane {
  /** @type {Lane[]} */ children = [];
  /** @type {LogEvent[]} */ events = [];
  /** @type {Span[]} */ spans = [];
  /** @type {Mark[]} */ marks = [];
  /**
   * In a graph, the indexes of the siblings that it followed.
   * @type {number[]}
   */
  after = [];
  /**
   * Its last emit or its model's last text, until a wait for a message takes that.
   * @type {unknown}
   */
  said = null;
  /** @type {Run} */ run;
  depth = 0;
  usage = noUsage();
  hasFailure = false;
  status = "";
  end = Infinity;
  endSeq = Infinity;
  agent = "";
  index = 0;
  /** How many of its spans of work, its other spans and its children are open, and how many of those children work. */
  open = { work: 0, waits: 0, children: 0, working: 0 };
  #worked = 0;
  /**
   * By the run's clock.
   * @type {number | null}
   */
  #workingSince = null;

  /** @param {Lane | null} parent @param {string} path @param {string} name @param {string} type @param {Moment} now */
  constructor(parent, path, name, type, now) {
    this.parent = parent;
    this.path = path;
    this.name = name;
    this.type = type;
    this.start = now.time;
    this.startSeq = now.seq;
    this.run = parent?.run ?? /** @type {any} */ (this);
    this.depth = parent ? parent.depth + 1 : 0;
    parent?.children.push(this);
  }

  /** @param {Mark["kind"]} kind @param {Moment} now */
  mark(kind, now) {
    this.marks.push({ kind, time: now.time });
    this.hasFailure ||= kind === "failure";
  }

  get isOpen() {
    return this.status !== "" && !ENDED.has(this.status);
  }

  /** @param {string} status @param {Moment} now */
  setStatus(status, now) {
    const wasOpen = this.isOpen;
    this.status = status;
    [this.end, this.endSeq] = this.isOpen ? [Infinity, Infinity] : [now.time, now.seq];
    if (this.parent) this.parent.open.children += +this.isOpen - +wasOpen;
    this.checkWork(now.time);
    this.parent?.checkWork(now.time);
  }

  /** A running branch is labelled with its run's status, such as "paused" or "asleep". */
  get statusLabel() {
    if (this.status !== "running") return this.status;
    return this.run.asleep ? "asleep" : this.run.status;
  }

  /**
   * A lane works while a span of work is open in or under it, or while its own code is all that it can be at.
   * @param {number} time
   */
  checkWork(time) {
    const { work, waits, children, working } = this.open;
    const works = this.isOpen && (work + working > 0 || waits + children === 0);
    if (works === (this.#workingSince !== null)) return;
    this.#worked = this.worked(time);
    this.#workingSince = works ? this.run.clock(time) : null;
    if (!this.parent) return;
    this.parent.open.working += works ? 1 : -1;
    this.parent.checkWork(time);
  }

  /**
   * Its working time, which leaves out waits, queues, and the time for which its run was stopped.
   * @param {number} now
   */
  worked(now) {
    return this.#worked + (this.#workingSince === null ? 0 : this.run.clock(now) - this.#workingSince);
  }
}

/** A run's own lane. The events that belong to no run have one too. */
export class Run extends Lane {
  /**
   * By path.
   * @type {Map<string, Lane>}
   */
  lanes = new Map([["", this]]);
  /**
   * The lanes whose work the last suspension cut off.
   * @type {Lane[]}
   */
  suspended = [];
  /**
   * The `run_suspended` or `run_finished` at which it stands.
   * @type {LogEvent | null}
   */
  stop = null;
  /**
   * Its waits for people, and their messages.
   * @type {(Span | LogEvent)[]}
   */
  dialogue = [];
  asleep = false;
  resumedSeq = 0;
  #seconds = 0;
  /** @type {number | null} */ #runningSince = null;

  /** @param {string} name @param {string} type @param {LogEvent} started @param {Moment} now */
  constructor(name, type, started, now) {
    super(null, "", name, type, now);
    this.id = started.run ?? "";
    this.started = started;
  }

  /**
   * A clock that goes only while the run is running.
   * @param {number} time
   */
  clock(time) {
    return this.#seconds + (this.#runningSince === null ? 0 : Math.max(time - this.#runningSince, 0));
  }

  /** @override @param {string} status @param {Moment} now */
  setStatus(status, now) {
    this.#seconds = this.clock(now.time);
    this.#runningSince = status === "running" && !this.asleep ? now.time : null;
    super.setStatus(status, now);
  }
}
