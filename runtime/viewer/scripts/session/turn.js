// One run in the transcript: its input, what it asked of people, and its outcome. Entries are only ever appended.

/** @import { Run, Span } from "../timeline/lane.js" */
/** @import { Links } from "./outcome.js" */
/** @import { LogEvent, Request } from "../common/types.js" */
import { valueBlock } from "../common/blocks.js";
import { el, render, setNotice, setText } from "../common/dom.js";
import { count, number, timeText, withDots } from "../common/format.js";
import { Card } from "./card.js";
import { outcome } from "./outcome.js";

/**
 * `decide` gives a card its controls.
 * @typedef {Links & { session: string, decide?: (card: Card) => void }} Host
 */

const MAX_OPEN = 20;
const MAX_PAST = 50;

/** @param {string} session @param {Span} span @returns {Request} */
function requestOf(session, { lane, opening, said }) {
  const { id, tool, args, bound, seq, time: since, client } = opening;
  const agent = lane.parent?.agent ?? "";
  const kind = client ? "tool" : "approval";
  return { session, run: lane.run.id, id, kind, branch: lane.path, agent, seq, since, tool, args, bound, said };
}

/** @param {Span | LogEvent} entry @returns {entry is Span} */
const isSpan = (entry) => "lane" in entry;

/** @param {Span | LogEvent} entry */
const awaitsDecision = (entry) => isSpan(entry) && entry.kind === "approval" && !entry.closing;

/** @param {string} caption @param {unknown} value */
const fromPerson = (caption, value) =>
  el("div", "sent", el("h4", {}, caption), value != null && valueBlock(value, typeof value === "string" ? 2000 : 300));

/** @param {Span} span */
function question({ lane, said }) {
  const caption = el("h4", {}, `${lane.agent} asked for a message`);
  return el("div", "reply", caption, said != null && valueBlock(said));
}

export class Turn {
  entries = el("div", "entries");
  rest = el("p", { className: "muted", hidden: true });
  outcome = el("div", "outcome");
  /** @type {Map<Span, Card>} */ open = new Map();
  /** How much of the run's dialogue has been dealt with. */
  next = 0;
  /** @type {{ size: number, element: HTMLElement } | null} */ skipped = null;

  /** @param {Run} run @param {Host} host */
  constructor(run, host) {
    this.run = run;
    this.host = host;
    const input = fromPerson(withDots(run.name, timeText(run.start)), run.started.input);
    this.element = el("article", "turn", input, this.entries, this.rest, this.outcome);
  }

  /** @param {boolean} isLast */
  update(isLast) {
    const { run, open } = this;
    for (const [span, card] of open) {
      if (!span.closing) continue;
      card.settle(span.closing);
      open.delete(span);
    }
    for (; this.next < run.dialogue.length; this.next++) {
      const entry = run.dialogue[this.next];
      if (awaitsDecision(entry) && open.size >= MAX_OPEN) break;
      if (awaitsDecision(entry) || run.dialogue.length - this.next <= MAX_PAST) this.append(entry);
      else this.skip();
    }
    const more = run.dialogue.slice(this.next).filter(awaitsDecision).length;
    setNotice(this.rest, more ? `${number(more)} more will follow these.` : "");
    render(this.outcome, `${run.statusLabel} ${run.stop?.seq} ${isLast}`, () => outcome(run, this.host));
  }

  /** @param {Span | LogEvent} entry */
  append(entry) {
    this.skipped = null;
    if (!isSpan(entry)) return this.entries.append(fromPerson(`To ${entry.to}`, entry.data));
    if (entry.kind === "message") return this.entries.append(question(entry));
    const card = new Card(requestOf(this.host.session, entry));
    if (entry.closing) card.settle(entry.closing);
    else {
      this.open.set(entry, card);
      this.host.decide?.(card);
    }
    this.entries.append(card.element);
  }

  skip() {
    this.skipped ??= { size: 0, element: this.entries.appendChild(el("p", "muted")) };
    setText(this.skipped.element, `The timeline has ${count(++this.skipped.size, "earlier exchange")}.`);
  }
}
