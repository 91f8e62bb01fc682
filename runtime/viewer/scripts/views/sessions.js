// The list of sessions, kept fresh.

import { href, parameter, query, remember } from "../common/address.js";
import { get, isDots, poll } from "../common/api.js";
import { badge, button, el, options, render, table, tableRow } from "../common/dom.js";
import { number, timeText } from "../common/format.js";

const SESSIONS_AT_ONCE = 50;
const COLUMNS = ["Session", "Status", "Topology", "Events", "Updated"];
const STATUSES = ["running", "waiting", "paused", "interrupted", "completed", "failed", "cancelled"];

/** @param {string} session */
export const sessionLink = (session, text = session) =>
  isDots(session) ? text : el("a", { href: href({ session }) }, text);

/** @param {Record<string, any>} info */
const row = ({ session, status, asleep, topology, events, updated }) =>
  tableRow(COLUMNS, [
    sessionLink(session),
    badge(asleep ? "asleep" : status),
    topology,
    number(events),
    timeText(updated),
  ]);

/** @param {AbortSignal} signal */
export function sessionsView(signal) {
  const prefix = el("input", { type: "search", placeholder: "Id starts with", ariaLabel: "Id starts with" });
  const choices = STATUSES.map((each) => /** @type {[string, string]} */ ([each, each]));
  const status = el("select", { ariaLabel: "Status" }, ...options([["", "Any status"], ...choices]));
  [prefix.value, status.value] = [parameter("prefix"), parameter("status")];
  let offset = Number(parameter("offset")) || 0;
  const newer = button("Newer", () => goTo(offset - SESSIONS_AT_ONCE));
  const older = button("Older", () => goTo(offset + SESSIONS_AT_ONCE));
  const rows = el("tbody", { id: "listed" });
  const empty = el("p", { className: "empty", hidden: true }, "No sessions.");
  const filters = () => ({ prefix: prefix.value, status: status.value, offset });

  const reload = poll(signal, async (signal) => {
    const page = await get(`sessions?${query({ ...filters(), limit: SESSIONS_AT_ONCE })}`, signal);
    render(rows, JSON.stringify(page), () => page.sessions.map(row));
    empty.hidden = page.sessions.length > 0;
    [newer.disabled, older.disabled] = [offset === 0, page.next == null];
  });

  /** @param {number} place */
  function goTo(place) {
    offset = Math.max(place, 0);
    remember(filters());
    reload();
  }
  prefix.oninput = status.onchange = () => goTo(0);
  const start = el("a", { className: "button primary end", href: href({ view: "topologies" }) }, "New run");
  return [el("div", "toolbar", prefix, status, el("span", "group", newer, older), start), table(COLUMNS, rows), empty];
}
