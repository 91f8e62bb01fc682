// A session as a chat, with a turn for each run. It follows the end, unless that would move a card that is being read.

/** @import { Run } from "../timeline/lane.js" */
/** @import { Host } from "./turn.js" */
import { byId, setNotice } from "../common/dom.js";
import { count } from "../common/format.js";
import { Streams } from "./streams.js";
import { Turn } from "./turn.js";

const RUNS_AT_ONCE = 20;
const NEAR_PIXELS = 40;

export class Transcript {
  scroller = byId("transcript");
  list = byId("turns");
  /** @type {Map<Run, Turn>} */ turns = new Map();
  streams = new Streams();
  limit = RUNS_AT_ONCE;
  follows = true;
  /** The top that the page has set, as opposed to the reader. */
  scrolledTo = 0;

  /** @param {Map<string, Run>} runs @param {Host} host */
  constructor(runs, host) {
    this.runs = runs;
    this.host = host;
    this.list.replaceChildren();
    this.list.style.minHeight = "";
    this.scroller.onscroll = () => {
      const { scrollTop, scrollHeight, clientHeight } = this.scroller;
      if (scrollTop !== this.scrolledTo) this.follows = scrollHeight - scrollTop - clientHeight < NEAR_PIXELS;
      this.pointBelow();
    };
    byId("earlier").onclick = () => {
      this.limit += RUNS_AT_ONCE;
      this.follows = false;
      this.update();
    };
    byId("below").onclick = () => {
      const [next] = this.cardsBelow();
      next?.scrollIntoView();
      next?.focus({ preventScroll: true });
    };
  }

  get openCards() {
    return [...this.turns.values()].flatMap((turn) => [...turn.open.values()].map((card) => card.element));
  }

  update() {
    const { list, turns } = this;
    const view = this.scroller.getBoundingClientRect();
    const isReading = [...list.querySelectorAll(".card")].some((card) => {
      const { top, bottom } = card.getBoundingClientRect();
      return top < view.bottom && bottom > view.top;
    });
    // If the list got shorter, the browser would scroll it back.
    list.style.minHeight = isReading ? `${list.getBoundingClientRect().height}px` : "";
    const runs = [...this.runs.values()];
    const shown = runs.slice(-this.limit);
    /** @type {Element | null} */
    let next = null;
    for (const run of shown.toReversed()) {
      const turn = turns.get(run) ?? new Turn(run, this.host);
      if (!turns.has(run)) list.insertBefore(turn.element, next);
      turns.set(run, turn);
      turn.update(!next);
      if (!next && turn.outcome.previousSibling !== this.streams.element) turn.outcome.before(this.streams.element);
      next = turn.element;
    }
    this.streams.draw();
    byId("no-runs").hidden = runs.length > 0;
    if (!(isReading && this.openCards.length)) {
      list.style.minHeight = "";
      this.dropAllBut(shown);
      setNotice(byId("earlier"), runs.length > turns.size ? count(runs.length - turns.size, "earlier run") : "");
      if (this.follows) this.scrollToEnd(turns.get(shown[shown.length - 1]));
    }
    this.pointBelow();
  }

  /** @param {Run[]} shown */
  dropAllBut(shown) {
    for (const [run, turn] of this.turns) {
      if (shown.includes(run) || !this.follows) continue;
      turn.element.remove();
      this.turns.delete(run);
    }
  }

  /**
   * A long outcome or card is read from its top.
   * @param {Turn | undefined} turn
   */
  scrollToEnd(turn) {
    const start = this.openCards[0] ?? (turn?.run.stop && turn.run.status !== "waiting" ? turn.outcome : null);
    this.scroller.scrollTop = start ? start.offsetTop - 12 : this.scroller.scrollHeight;
    this.scrolledTo = this.scroller.scrollTop;
  }

  cardsBelow() {
    const { bottom } = this.scroller.getBoundingClientRect();
    return this.openCards.filter((card) => card.getBoundingClientRect().top > bottom - NEAR_PIXELS);
  }

  pointBelow() {
    const { length } = this.scroller.offsetHeight ? this.cardsBelow() : [];
    setNotice(byId("below"), length ? `${count(length, "call waits", "calls wait")} below` : "");
  }
}
