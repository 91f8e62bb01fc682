// All that waits for a person. A card keeps its place until the view is left, and new ones come at the end.

/** @import { LogEvent, Request } from "../common/types.js" */
import { query } from "../common/address.js";
import { get, isDots, poll, post, Refusal, sessionPath } from "../common/api.js";
import { badge, button, el, fill, setNotice, setText } from "../common/dom.js";
import { Draft } from "../common/draft.js";
import { count } from "../common/format.js";
import { setHostsName } from "../common/person.js";
import { Card, context } from "../session/card.js";
import { addControls } from "../session/decide.js";
import { sessionLink } from "./sessions.js";

const CARDS_AT_ONCE = 25;

/**
 * An agent has one box for all its messages, so that a draft outlasts the wait for which it was begun.
 * @param {Request} request
 */
const keyOf = ({ session, run, kind, agent, since, id }) =>
  JSON.stringify([session, run, kind === "message" ? agent : [id, since]]);

/**
 * Reads pages until it has `size` requests, or all.
 * @param {number} size
 * @param {string} session
 * @param {AbortSignal} signal
 */
async function read(size, session, signal) {
  /** @type {Map<string, Request>} */
  const found = new Map();
  /** @type {string[]} */
  const damaged = [];
  let after = "";
  do {
    const page = await get(`inbox?${query({ session, after, limit: Math.min(size - found.size, 100) })}`, signal);
    for (const request of page.waiting) found.set(keyOf(request), request);
    if (page.user) setHostsName(page.user);
    damaged.push(...page.damaged);
    after = page.next;
  } while (after && found.size < size);
  return { found, damaged, isAll: !after };
}

/**
 * The decision on a call, if it is among the next events.
 * @param {Request} request
 * @param {number} after
 */
async function decisionOf({ session, run, id }, after) {
  if (isDots(session)) return undefined;
  const page = await get(`${sessionPath(session, "events")}?after=${after}&limit=200`).catch(() => null);
  return /** @type {LogEvent[] | undefined} */ (page?.events)?.find(
    (e) => e.kind === "approval_decided" && e.run === run && e.id === id,
  );
}

/**
 * The session may have been deleted, or closed to this reader.
 * @param {unknown} error
 */
function noneIfGone(error) {
  if (error instanceof Refusal && [403, 404].includes(error.status)) return { found: new Map() };
  throw error;
}

class InboxCard extends Card {
  state = el("p", "muted");

  /** @param {Request} request @param {() => void} reload */
  constructor(request, reload) {
    const { session, run, topology, agent } = request;
    const stopped = badge("paused");
    super(request, el("p", "origin", sessionLink(session), el("span", "muted", topology), stopped));
    this.stopped = stopped;
    this.showStatus(request);
    if (request.kind !== "message") {
      addControls(this, async (seq) => {
        this.settle(await decisionOf(request, seq - 1));
        reload();
      });
      return;
    }
    /** @param {unknown} data @param {string} key */
    const send = async (data, key) => {
      await post(sessionPath(session, "send"), { data, to: agent, run }, key);
      setText(this.state, "Sent.");
      reload();
    };
    fill(this.footer, new Draft("Message", [el("button", "primary", "Send")], send, this.state).element);
  }

  /** @param {Request} request */
  showStatus({ status }) {
    const isStopped = status === "paused" || status === "interrupted";
    setNotice(this.stopped, isStopped ? `${status}: it goes on only when resumed` : "");
  }

  /** @param {Request | undefined} request As it is listed now, if it is. */
  async update(request) {
    if (request) this.showStatus(request);
    if (this.request.kind !== "message") {
      if (request) return;
      const decision = await decisionOf(this.request, this.request.seq);
      if (this.isOpen) this.settle(decision);
      return;
    }
    this.isOpen = Boolean(request);
    this.element.classList.toggle("closed", !request);
    if (!request) return setText(this.state, this.state.textContent === "Sent." ? "Sent." : "It no longer waits.");
    if (request.seq === this.request.seq) return;
    this.request = request;
    this.body.style.height ||= `${this.body.getBoundingClientRect().height}px`;
    fill(this.body, ...context(request)).scrollTop = this.body.scrollHeight;
    setText(this.state, "It has asked again.");
  }
}

/** @param {AbortSignal} signal */
export function inboxView(signal) {
  /** @type {Map<string, InboxCard>} */
  const cards = new Map();
  let size = CARDS_AT_ONCE;
  const [list, summary] = [el("div", "cards"), el("p", { className: "muted", role: "status" }, "Looking…")];
  const more = button("", () => {
    size += CARDS_AT_ONCE;
    reload();
  });
  const problem = el("p", "problem");
  more.hidden = problem.hidden = true;

  const reload = poll(signal, async (signal) => {
    const { found, damaged, isAll } = await read(size, "", signal);
    // One that is not listed may only have moved to a later page.
    const missing = [...cards].filter(([key, card]) => card.isOpen && !found.has(key));
    /** @type {Map<string, Request>} */
    const elsewhere = new Map();
    for (const session of new Set(missing.map(([, card]) => card.request.session))) {
      for (const [key, request] of (await read(Infinity, session, signal).catch(noneIfGone)).found)
        elsewhere.set(key, request);
    }
    await Promise.all(missing.map(([key, card]) => card.update(elsewhere.get(key))));
    const open = () => [...cards.values()].filter((card) => card.isOpen).length;
    let hasMore = !isAll;
    for (const [key, request] of found) {
      if (cards.has(key)) cards.get(key)?.update(request);
      else if (open() >= size) hasMore = true;
      else {
        const card = new InboxCard(request, () => reload());
        cards.set(key, card);
        list.append(card.element);
      }
    }
    const waiting = `${count(open(), "request waits", "requests wait")}${hasMore ? ", and there are more" : ""}.`;
    setText(summary, open() ? waiting : "Nothing waits for a person.");
    setNotice(problem, damaged.length ? `The logs of these sessions cannot be read: ${damaged.join(", ")}` : "");
    setNotice(more, hasMore ? "Show more" : "");
    // If the list got shorter, the browser would scroll it back.
    column.style.minHeight = `${column.getBoundingClientRect().height}px`;
  });
  const column = el("div", "column", el("div", "title", el("h1", {}, "Inbox"), summary), list, more, problem);
  return [column];
}
