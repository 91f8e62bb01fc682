// The page as served: the address's fragment names a session to follow, and otherwise the sessions are listed.

const REFRESH_MS = 200;

async function follow(session, signal) {
  timeline.open(session);
  const controls = new Controls(session);
  let connected = false;
  let drawn = -1;
  const refresh = () => {
    const { fold } = timeline;
    controls.update(fold);
    if (fold.seq === drawn && (!connected || ENDED.has(fold.lastRun?.status))) return;
    if (connected) timeline.now = serverTime();
    drawn = fold.seq;
    timeline.refresh();
  };
  const timer = setInterval(refresh, REFRESH_MS);
  signal.addEventListener("abort", () => clearInterval(timer));
  refresh();

  while (!signal.aborted) {
    try {
      const path = `${sessionPath(session, "stream")}?until=never&after=${timeline.fold.seq}`;
      const response = await request(path, { signal });
      connected = true;
      setNotice("connection", "");
      await readStream(response, (event) => signal.aborted || timeline.fold.add(event));
    } catch (error) {
      if (signal.aborted) return;
      // It was deleted. If its id is used again, the log starts over.
      if (error.status === 404 && timeline.fold.seq) timeline.open(session);
      setNotice("connection", `${explain(error)}. Trying again.`);
    }
    connected = false;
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
