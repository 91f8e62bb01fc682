// The page as a file: its log is inside it.

import { byId } from "./common/dom.js";
import { parseJson } from "./common/json.js";
import { SessionView } from "./session/session.js";

const [session, ...lines] = byId("log").textContent.split("\n");
byId("log").remove();
byId("bar").remove();
const view = new SessionView(JSON.parse(session));
for (const line of lines) view.layout.add(parseJson(line));
view.refresh();
view.transcript.update();
