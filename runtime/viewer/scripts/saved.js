// The page as a file: its log is inside it.

const [savedSession, ...savedEvents] = byId("log").textContent.split("\n");
byId("log").remove();
timeline.open(JSON.parse(savedSession));
for (const line of savedEvents) timeline.layout.add(parseJson(line));
timeline.refresh();
