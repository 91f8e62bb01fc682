// The page as served: the address's fragment names a session to follow, and otherwise the sessions are listed.

const REFRESH_MS = 200;

async function follow(session, signal) {
  timeline.open(session);
  const controls = new Controls(session);
  let connected = false;
  let drawn = -1;
  const refresh = () => {
    const { layout } = timeline;
    controls.update(layout);
    if (layout.seq === drawn && (!connected || ENDED.has(layout.lastRun?.status))) return;
    if (connected) timeline.now = serverTime();
    drawn = layout.seq;
    timeline.refresh();
  };
  const timer = setInterval(refresh, REFRESH_MS);
  signal.addEventListener("abort", () => clearInterval(timer));
  refresh();

  while (!signal.aborted) {
    // A browser has six connections to a server. If hidden tabs kept theirs, a click on Approve could hang.
    if (document.hidden) {
      await pause(RETRY_MS);
      continue;
    }
    const hidden = new AbortController();
    document.addEventListener("visibilitychange", () => hidden.abort(), { signal: hidden.signal });
    try {
      const path = `${sessionPath(session, "timeline/stream")}?after=${timeline.layout.seq}`;
      const response = await request(path, { signal: AbortSignal.any([signal, hidden.signal]) });
      connected = true;
      setNotice("connection", "");
      await readStream(response, (event) => {
        if (signal.aborted) return;
        // What lay between has been trimmed, and with it perhaps the end of a run that is shown.
        if (timeline.layout.seq && event.seq > timeline.layout.seq + 1) timeline.open(session);
        timeline.layout.add(event);
      });
    } catch (error) {
      if (signal.aborted) return;
      // It was deleted. If its id is used again, the log starts over.
      if (error.status === 404 && timeline.layout.seq) timeline.open(session);
      if (!hidden.signal.aborted) setNotice("connection", `${explain(error)}. Trying again.`);
    } finally {
      hidden.abort();
      connected = false;
    }
    await pause(RETRY_MS);
  }
}

let visit = new AbortController();

function route() {
  visit.abort();
  visit = new AbortController();
  for (const id of ["sessions", "timeline", "status", "connection", "refusal"]) byId(id).hidden = true;
  for (const id of ["totals", "actions"]) byId(id).replaceChildren();
  const session = new URLSearchParams(location.hash.slice(1)).get("session");
  session ? follow(session, visit.signal) : listSessions(visit.signal);
}

byId("home").href = "#";
addEventListener("hashchange", route);
route();
