// The panel that shows one lane's events.

/** @import { Lane, Span } from "./lane.js" */
import { describe } from "../common/descriptions.js";
import { button, byId, el, fill, note, setText } from "../common/dom.js";
import { duration, timeText, usageText, withDots } from "../common/format.js";

const EVENTS_AT_ONCE = 100;

export class Details {
  panel = byId("details");
  /** @type {Lane | null} */ lane = null;
  next = 0;
  limit = 0;
  badge = el("span");
  facts = el("span", "muted");
  list = el("div");
  more = button("Show more", () => this.showMore(), "more");

  /** @param {() => void} onClose */
  constructor(onClose) {
    this.close = el("button", { className: "close", ariaLabel: "Close", onclick: onClose }, "\u00d7");
    this.panel.addEventListener("keydown", (event) => event.key === "Escape" && onClose());
  }

  /**
   * With a span, it opens at that span's event.
   * @param {Lane | null} lane
   * @param {Span} [span]
   */
  open(lane, span) {
    this.lane = lane;
    this.panel.hidden = !lane;
    if (!lane) return;
    const chosen = lane.events.findIndex((event) => event.seq >= (span?.startSeq ?? 0));
    this.next = chosen < EVENTS_AT_ONCE ? 0 : chosen;
    this.limit = this.next + EVENTS_AT_ONCE;
    fill(
      this.panel,
      el("div", "summary", el("h2", {}, lane.path || lane.name), this.close, el("p", {}, this.badge, " ", this.facts)),
      this.next > 0 && button("Show from the start", () => this.open(lane), "more"),
      fill(this.list),
      this.more,
    );
    const place = chosen - this.next;
    this.update();
    const section = span && /** @type {HTMLElement | undefined} */ (this.list.children[place]);
    section?.classList.add("chosen");
    this.panel.scrollTop = section ? section.offsetTop - 100 : 0;
  }

  showMore() {
    this.limit += EVENTS_AT_ONCE;
    this.update();
  }

  /** It only appends, so that a live run does not disturb whoever is reading. */
  update() {
    const { lane } = this;
    if (!lane) return;
    const [took, worked] = [lane.end - lane.start, lane.worked(lane.end)];
    const time = !lane.isOpen && duration(took) + (worked < took * 0.9 ? `, of which ${duration(worked)} at work` : "");
    this.badge.className = `badge ${lane.statusLabel}`;
    setText(this.badge, lane.statusLabel);
    setText(this.facts, withDots(lane.type, time, usageText(lane.usage)));
    for (; this.next < Math.min(this.limit, lane.events.length); this.next++) {
      const event = lane.events[this.next];
      const [color, heading, ...blocks] = describe(event);
      const title = `Event ${event.seq}, ${timeText(event.time)}`;
      const offset = el("time", { title }, `+${duration(Math.max(event.time - lane.start, 0))}`);
      const masked = event.masked && note("A secret was masked in this event.");
      this.list.append(el("section", color, el("h3", {}, el("span", {}, heading), offset), ...blocks, masked));
    }
    this.more.hidden = this.next >= lane.events.length;
  }
}
