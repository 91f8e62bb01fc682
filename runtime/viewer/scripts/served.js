// The page as served. The address's fragment names a session to follow, or a view.

/** @import { Child } from "./dom.js" */
import { parameter } from "./address.js";
import { reportConnection } from "./api.js";
import { notify } from "./dialogs.js";
import { byId, fill, setTitle } from "./dom.js";
import { entitiesView } from "./entities.js";
import { entityView } from "./entity.js";
import { inboxView } from "./inbox.js";
import { LiveSession } from "./live.js";
import { askForName, setHostsName } from "./person.js";
import { sessionsView } from "./sessions.js";
import { topologiesView } from "./topologies.js";

/**
 * Each view's link in the bar, and what makes it.
 * @type {Map<string, [string, (signal: AbortSignal) => Child[]]>}
 */
const VIEWS = new Map([
  ["topologies", ["Topologies", topologiesView]],
  ["inbox", ["Inbox", inboxView]],
  ["entities", ["Entities", entitiesView]],
  ["entity", ["Entities", entityView]],
]);

let visit = new AbortController();

function route() {
  visit.abort();
  visit = new AbortController();
  notify();
  reportConnection();
  document.querySelector("dialog")?.close();
  const session = parameter("session");
  const [title, make] = VIEWS.get(parameter("view")) ?? ["Sessions", sessionsView];
  for (const link of byId("nav").children) link.ariaCurrent = link.textContent === title ? "page" : null;
  setTitle(title);
  byId("session").hidden = !session;
  byId("view").hidden = Boolean(session);
  fill(byId("view"), ...(session ? [] : make(visit.signal))).scrollTop = 0;
  if (session) new LiveSession(session, visit.signal).follow();
}

byId("person").onclick = askForName;
setHostsName(null);
addEventListener("hashchange", route);
route();
