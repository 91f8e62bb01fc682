// The list of sessions, kept fresh.

const SESSIONS_AT_ONCE = 50;
const POLL_MS = 2000;

async function listSessions(signal) {
  let offset = 0;
  let asked = 0;
  let shown = null;

  async function load() {
    const turn = ++asked;
    const query = new URLSearchParams({ offset, limit: SESSIONS_AT_ONCE, prefix: byId("prefix").value });
    if (byId("only").value) query.set("status", byId("only").value);
    try {
      const text = await (await request(`sessions?${query}`, { signal })).text();
      if (turn !== asked) return;
      setNotice("connection", "");
      const page = JSON.parse(text);
      if (text !== shown) byId("listed").replaceChildren(...page.sessions.map(sessionRow));
      shown = text;
      byId("no-sessions").hidden = page.sessions.length > 0;
      byId("newer").disabled = offset === 0;
      byId("older").disabled = page.next == null;
      byId("sessions").hidden = false;
    } catch (error) {
      if (!signal.aborted) setNotice("connection", `${explain(error)}. Trying again.`);
    }
  }

  const goTo = (place) => {
    offset = Math.max(place, 0);
    load();
  };
  byId("prefix").oninput = byId("only").onchange = () => goTo(0);
  byId("newer").onclick = () => goTo(offset - SESSIONS_AT_ONCE);
  byId("older").onclick = () => goTo(offset + SESSIONS_AT_ONCE);
  setTitle("Sessions");
  while (!signal.aborted) {
    await load();
    await pause(POLL_MS);
  }
}

function sessionRow({ session, status, asleep, topology, events, updated }) {
  if (asleep) status = "asleep";
  const cells = [
    // A browser resolves these two in a path, however they are escaped.
    [".", ".."].includes(session) ? session : el("a", { href: `#${new URLSearchParams({ session })}` }, session),
    el("span", { className: `badge ${status}` }, status),
    topology,
    events.toLocaleString("en"),
    new Date(updated * 1000).toLocaleString(),
  ];
  return el("tr", {}, ...cells.map((cell) => el("td", {}, cell)));
}
