// The page as served. The address's fragment names a session to follow, or a view.

/** @import { Child } from "./common/dom.js" */
import { parameter } from "./common/address.js";
import { reportConnection } from "./common/api.js";
import { notify } from "./common/dialogs.js";
import { byId, fill, setTitle } from "./common/dom.js";
import { askForName, setHostsName } from "./common/person.js";
import { LiveSession } from "./session/live.js";
import { entitiesView } from "./views/entities.js";
import { entityView } from "./views/entity.js";
import { inboxView } from "./views/inbox.js";
import { sessionsView } from "./views/sessions.js";
import { topologiesView } from "./views/topologies.js";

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
