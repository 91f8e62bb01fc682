// Pause, resume, retry and cancel. Each names the run that was shown when it was chosen, so it cannot reach a later
// one.

/** @import { Run } from "../timeline/lane.js" */
/** @import { Layout } from "../timeline/layout.js" */
import { href } from "../common/address.js";
import { post, sessionPath } from "../common/api.js";
import { causeText } from "../common/blocks.js";
import { act, ask, notify } from "../common/dialogs.js";
import { button, byId, el, fill, note } from "../common/dom.js";
import { number } from "../common/format.js";
import { failedItems } from "./failures.js";

export class Commands {
  /**
   * A pause is in the log only once the calls in flight have ended.
   * @type {{ run: Run, seq: number } | null}
   */
  pausing = null;
  /** @type {{ run: Run, seq: number } | null} */ resuming = null;
  entity = el("a", { className: "button", hidden: true }, "Entity");

  /** @param {string} session @param {() => Layout} layout */
  constructor(session, layout) {
    this.session = session;
    this.layout = layout;
    /** @param {string} verb @param {(run: Run) => Promise<unknown>} command */
    const onLastRun = (verb, command) => (/** @type {Event} */ event) => {
      const run = layout().lastRun;
      if (run) act(event.target, verb, () => command(run));
    };
    this.buttons = {
      pause: button(
        "Pause",
        onLastRun("pause", (run) => this.pause(run)),
      ),
      resume: button(
        "Resume",
        onLastRun("resume", (run) => this.resume(run)),
        "primary",
      ),
      cancel: button(
        "Cancel run",
        onLastRun("cancel", (run) => this.cancel(run)),
        "danger",
      ),
    };
    fill(byId("actions"), this.entity, ...Object.values(this.buttons));
    this.update();
  }

  /** Whether a pause has been asked for, and the run has not stopped since. */
  get isPausing() {
    const { run, seq = 0 } = this.pausing ?? {};
    return run?.status === "running" && !run.events.some((event) => event.kind === "run_suspended" && event.seq > seq);
  }

  update() {
    const run = this.layout().lastRun;
    this.buttons.pause.hidden = run?.status !== "running" || this.isPausing;
    this.buttons.resume.hidden = run?.status !== "paused" && run?.status !== "interrupted";
    this.buttons.cancel.hidden = !run?.isOpen;
    const { message, topology } = this.layout().started;
    this.entity.hidden = !message;
    if (message) this.entity.href = href({ view: "entity", topology, entity: message.entity, key: message.key });
    const stop = this.resuming?.run.stop;
    if (stop && stop.seq > (this.resuming?.seq ?? 0)) {
      if (stop.status === "paused" && stop.error) notify(`It paused again. ${causeText(stop.error)}`);
      this.resuming = null;
    }
  }

  /** @param {Run} run */
  async pause(run) {
    const { seq } = this.layout();
    await post(sessionPath(this.session, "pause"), { run: run.id });
    this.pausing = { run, seq };
  }

  /** @param {Run} run */
  async resume(run, retry_failed = false) {
    const { seq } = this.layout();
    await post(sessionPath(this.session, "resume"), { run: run.id, retry_failed });
    this.resuming = { run, seq };
  }

  /** @param {Run} run */
  async cancel(run) {
    if (!(await ask(`Cancel ${run.name}?`, [note("It cannot be resumed.")], "Cancel it"))) return;
    const { status } = await post(sessionPath(this.session, "cancel"), { run: run.id });
    if (status !== "cancelled") notify(`Nothing was cancelled: ${run.name} had already ${status}.`);
  }

  /**
   * Only the last run can be reopened, and an entity's cannot.
   * @param {Run} run
   */
  retry(run) {
    const failed = run.status === "completed" ? failedItems(run).length : 0;
    if (run !== this.layout().lastRun || run.started.message || !(failed || run.status === "failed")) return null;
    const retry = button(failed ? `Retry the ${number(failed)} that failed` : "Retry", (event) =>
      act(event.target, "retry", () => this.resume(run, failed > 0)),
    );
    const effect = failed ? "The steps after them run again too." : "What has finished is not done again.";
    return el("div", "buttons", retry, note(effect));
  }
}
