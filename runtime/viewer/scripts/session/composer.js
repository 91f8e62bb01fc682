// The box under a session's transcript. Its value starts the next run, or goes to an agent of the run under way.

/** @import { Span } from "../timeline/lane.js" */
/** @import { Layout } from "../timeline/layout.js" */
/** @import { Topology } from "../common/types.js" */
import { query } from "../common/address.js";
import { entityPath, post, sessionPath } from "../common/api.js";
import { byId, el, fill, options, render, setNotice } from "../common/dom.js";
import { Draft, needsJson } from "../common/draft.js";
import { traitsOf } from "../common/traits.js";

/** A target is this, or else the JSON of a run's id, the run's name, and an agent. */
const NEW_RUN = "new";

export class Composer {
  target = el("select", { ariaLabel: "To", onchange: () => this.onChosen() });
  send = el("button", "primary", "Send");
  hint = el("p", { className: "muted", hidden: true });
  /** @type {Topology[]} */ topologies = [];
  /** Whether the reader has picked the target, for the value that comes next. */
  isChosen = false;
  /**
   * Values go one after the other, so that they arrive in order.
   * @type {Promise<unknown>}
   */
  queue = Promise.resolve();

  /**
   * @param {string} session
   * @param {string} topology For a session that has had no run.
   * @param {() => Layout} layout
   * @param {() => void} onSend
   */
  constructor(session, topology, layout, onSend) {
    this.session = session;
    this.topology = topology;
    this.layout = layout;
    this.draft = new Draft(
      "Message",
      [this.send],
      (value, key) => {
        const target = this.target.value;
        this.isChosen = false;
        onSend();
        const sent = this.queue.then(() => this.deliver(target, value, key));
        this.queue = sent.catch(() => null);
        return sent;
      },
      this.target,
    );
    fill(byId("compose"), this.draft.element, this.hint).hidden = true;
  }

  onChosen() {
    this.isChosen = true;
    this.update();
  }

  /** @param {string} target @param {unknown} value @param {string} key */
  deliver(target, value, key) {
    if (target !== NEW_RUN) {
      const [run, , to] = JSON.parse(target);
      return post(sessionPath(this.session, "send"), { data: value, to, run }, key);
    }
    const { topology = this.topology, message } = this.layout().started;
    if (message) return post(`${entityPath(message)}/tell?${query({ topology })}`, { message: value }, key);
    return post("runs", { topology, session: this.session, input: value }, key);
  }

  update() {
    const { lastRun: run, open } = this.layout();
    const { topology: name = this.topology, message } = this.layout().started;
    const topology = this.topologies.find((each) => each.name === name);
    const waits = [...open.values()].filter((span) => span.kind === "message");
    // An agent that is busy with one message is likely to be meant for the next.
    const latest = run?.isOpen && !waits.length && run.dialogue.findLast((entry) => entry.kind === "message");
    if (latest) waits.push(/** @type {Span} */ (latest));
    const waiting = [...new Set(waits.map(({ lane }) => lane.agent))];
    const readers = (topology?.nodes ?? []).filter(({ kind }) => traitsOf(kind).leaf && !traitsOf(kind).entity);
    const agents = run?.isOpen ? new Set([...waiting, ...readers.map((node) => node.name)]) : [];
    const current = [...agents].map((agent) => JSON.stringify([run?.id, run?.name, agent]));
    const isBlocked = Boolean(run?.isOpen && !message);

    // What has been typed keeps its target, unless that is a run which cannot start while an agent waits.
    const kept = this.target.value;
    const keeps = kept && (this.isChosen || (!this.draft.isEmpty && !(kept === NEW_RUN && waiting.length)));
    const chosen = keeps ? kept : waiting.length ? current[0] : NEW_RUN;
    const targets = [...new Set([NEW_RUN, ...current, chosen])];
    /** @param {string} target */
    const label = (target) => {
      if (target === NEW_RUN) return message ? `Tell ${message.entity}` : "New run";
      const [, runName, agent] = JSON.parse(target);
      return current.includes(target) ? `To ${agent}` : `To ${agent}, in ${runName}`;
    };
    render(this.target, targets.map(label).join() + run?.id, () => options(targets.map((each) => [each, label(each)])));
    if (this.target.value !== chosen) this.target.value = chosen;

    const hasEnded = chosen !== NEW_RUN && !current.includes(chosen);
    const mustWait = chosen === NEW_RUN && isBlocked;
    this.send.ariaDisabled = hasEnded || mustWait ? "true" : null;
    const hint = hasEnded
      ? "That run has ended. Choose where this goes."
      : `The next run can start when ${run?.name} has ended.`;
    setNotice(this.hint, this.send.ariaDisabled && !this.draft.isEmpty ? hint : "");
    const schema = (message ? topology?.entities.find((each) => each.name === message.entity) : topology)?.input_schema;
    const last = run?.started.input;
    this.draft.expect(chosen === NEW_RUN && (needsJson(schema) || (last != null && typeof last !== "string")));
    const appears = byId("compose").hidden && name;
    byId("compose").hidden = !name;
    if (appears && !run) this.draft.text.focus();
  }
}
