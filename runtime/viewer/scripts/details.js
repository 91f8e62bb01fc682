// The panel that shows one lane's events: prompts, answers, arguments, results, errors, usage and the state written.

const EVENTS_AT_ONCE = 100;
const CHARACTERS_AT_ONCE = 20000;
const INLINE_IMAGE = /^data:image\/(png|jpeg|gif|webp);base64,/i;

function textBlock(value) {
  const text = asText(value);
  if (text.length <= CHARACTERS_AT_ONCE) return el("pre", {}, text);
  const onclick = () => block.replaceChildren(inert(text));
  const more = el("button", { type: "button", onclick }, `Show all ${count(text.length, "character")}`);
  const block = el("pre", {}, text.slice(0, CHARACTERS_AT_ONCE), "\n", more);
  return block;
}

const titled = (title, ...blocks) => el("div", {}, el("h4", {}, title), ...blocks);
const field = (title, value) => (value == null || value === "" ? null : titled(title, textBlock(value)));
const note = (text) => (text ? el("p", { className: "muted" }, text) : null);
const usageNote = (usage, ...more) => note(withDots(usageText(usage), ...more));
const written = (key, value = null, how = "") => titled(`State written: ${key}${how}`, textBlock(value));

const boundField = ({ args, bound = args }) => (asText(bound) === asText(args) ? null : field("With defaults", bound));

function errorField(error) {
  if (!error) return null;
  const cause = `${error.type}: ${error.message}`;
  return field(error.branch ? `Error in ${error.branch}` : "Error", [cause, error.traceback ?? ""].join("\n\n").trim());
}

function changesField(changes = []) {
  if (!changes.length) return null;
  return el("div", {}, ...changes.map(({ key, op, value }) => written(key, value, op === "set" ? "" : ` (${op})`)));
}

function contentField(title, parts) {
  const blocks = parts.map((part) => {
    if (part.type === "text") return field(title, part.text);
    if (part.type === "tool_call") return titled(`Calls ${part.name}`, textBlock(part.arguments));
    if (part.type === "document") return field("Document", part.name ?? part.url?.slice(0, 200) ?? part.media_type);
    if (part.type !== "image") return note(`A part that only ${part.protocol} reads`);
    const source = part.url ?? `data:${part.media_type};base64,${part.data}`;
    // Fetching an address that a model or a tool chose would tell its owner who reads this page.
    if (!INLINE_IMAGE.test(source)) return field("Image, not loaded", part.url ?? part.media_type);
    return titled("Image", el("img", { src: source, alt: "An image in the message" }));
  });
  return el("div", {}, ...blocks);
}

const timeText = (seconds) => new Date(seconds * 1000).toLocaleString();
const untilNote = (e, seconds) => (seconds == null ? null : note(`Until ${timeText(e.time + seconds)}`));
const repeatNote = (e) => (e.repeat ? note("An earlier attempt has done this, so it is not done again") : null);

/** For a message to an entity: its name, its schedule and its sender. */
function messageNote({ name, cron, timezone, sender }, due) {
  const when = cron ? `At each tick of ${cron} (${timezone ?? "UTC"})` : due != null && `Due ${timeText(due)}`;
  return note(withDots(when, name && `Named ${name}`, sender && `From ${sender}`));
}

/** For each kind of event: its color, its heading, and its blocks. */
const DESCRIPTIONS = {
  run_started: (e) => [
    "",
    e.message ? `Started by a message to ${e.message.entity}/${e.message.key}` : "Started",
    note(withDots(`Run ${e.run}`, e.tenant && `Tenant ${e.tenant}`)),
    e.message ? messageNote(e.message, e.message.due) : null,
    field("Input", e.input),
    changesField(e.changes),
  ],
  run_slept: (e) => ["time", "Fell asleep", note(e.released ? "It needs no process" : "It stays in its process")],
  trimmed: (e) => ["", `Removed the events up to ${e.through.toLocaleString("en")}`],
  run_suspended: (e) => [e.error ? "failure" : "", `Stopped: ${e.status}`, errorField(e.error)],
  run_resumed: (e) => ["", e.retry_failed ? "Resumed, to retry what failed" : "Resumed"],
  run_finished: (e) => [...ending(e), field("Output", e.output), changesField(e.changes)],
  agent_started: (e) => ["", e.attempt > 1 ? `Attempt ${e.attempt}` : "Started"],
  agent_finished: (e) => [...ending(e), e.saved_as ? written(e.saved_as, e.output) : field("Output", e.output)],
  fanned_out: (e) => ["", `Fanned out to ${count(e.count, "branch", "branches")}`],
  items_read: (e) => [
    "",
    e.items.length ? `Read ${count(e.items.length, "item")}, from item ${e.first.toLocaleString("en")}` : "Read no item",
    note(withDots(e.total != null && `${count(e.total, "item")} expected in all`, e.last && "The source has ended")),
    field("Cursor", e.position.cursor),
  ],
  item_finished: (e) => [
    e.error ? "failure" : "",
    `Item ${e.index.toLocaleString("en")} ${!e.error ? "completed" : e.child ? "failed" : "could not be read"}`,
    note(e.retried && "This replaces its earlier failure"),
    field("Input", e.input),
    field("Output", e.output),
    errorField(e.error),
  ],
  item_retried: (e) => ["", `Queued item ${e.index.toLocaleString("en")} again`, field("Input", e.input)],
  items_delivered: (e) => ["", `Delivered ${count(e.count, "result")}`, field("The sink's cursor", e.cursor)],
  joined: (e) => ["", "Joined", field("Winners", e.winners.join(", "))],
  skipped: (e) => ["", `Skipped ${e.agents.join(", ")}`],
  agent_called: (e) => ["", `Called ${e.agent}`, field("Input", e.input), note(`Effect ${e.ordinal}`)],
  handed_off: (e) => ["", `Handed off to ${e.to}`],
  emitted: (e) => ["", "Emitted", textBlock(e.data)],
  state_set: (e) => ["", "Set", written(e.key, e.value)],
  step_started: (e) => ["step", `Step ${e.name}`, note(`Effect ${e.ordinal}`)],
  step_finished: (e) => [
    e.error ? "failure" : "step",
    `Step ${e.name} ${e.error ? "raised" : "returned"}`,
    field("Result", e.output),
    errorField(e.error),
  ],
  timer_started: (e) => [
    "time",
    `${e.sleep ? "Slept for" : "Set a deadline in"} ${duration(e.seconds)}`,
    untilNote(e, e.seconds),
    note(`Effect ${e.ordinal}`),
  ],
  timer_fired: (e) => ["time", e.sleep ? "The sleep ended" : "The deadline passed", note(`Effect ${e.ordinal}`)],
  timer_stopped: (e) => ["time", "The wait ended before its deadline", note(`Effect ${e.ordinal}`)],
  entity_told: (e) => [
    e.error ? "failure" : "answer",
    `Told ${e.entity}/${e.key}`,
    textBlock(e.data),
    messageNote(e, e.after == null ? e.at : e.time + e.after),
    repeatNote(e),
    errorField(e.error),
  ],
  entity_asked: (e) => [
    "answer",
    `Asked ${e.entity}/${e.key}`,
    textBlock(e.data),
    untilNote(e, e.timeout),
    repeatNote(e),
  ],
  entity_answered: (e) => [
    e.error ? "failure" : "answer",
    `${e.error ? "No answer" : "Answer"} from ${e.entity}/${e.key}`,
    field("Output", e.output),
    errorField(e.error),
  ],
  unscheduled: (e) => ["answer", `Unscheduled ${e.name} at ${e.entity}/${e.key}`, repeatNote(e)],
  effect_cancelled: (e) => ["", `Cancelled effect ${e.ordinal}`],
  woken: (e) => ["", "Woken by a timer or event of its own", note(`After ${duration(e.seconds)}`)],
  patched: (e) => ["", `Took the new side of ${e.name}`],
  discarded: (e) => [
    "failure",
    `Changed code discarded ${count(e.ordinals.length, "effect")}`,
    field("Ordinals", e.ordinals.join(", ")),
  ],
  prompted: (e) => ["", "Prompted", field("Instruction", e.instruction), contentField("Prompt", e.content)],
  model_called: (e) => ["model", `Asked ${e.model}`],
  model_replied: (e) => ["model", "Replied", contentField("Answer", e.content), usageNote(e.usage, e.finish, e.reused && "reused")],
  model_failed: (e) => [
    "failure",
    e.overflow ? "The request was too long" : e.retrying ? "The request failed, and is retried" : "The request failed",
    errorField(e.error),
    usageNote(e.usage),
  ],
  answer_rejected: (e) => ["failure", "The answer was sent back", field("Reason", e.reason)],
  nudged: (e) => ["", "Nudged", textBlock(e.text)],
  truncated: (e) => ["", "Cut results", ...e.limits.map(([id, limit]) => note(`${id}: ${count(limit, "character")}`))],
  summarized: (e) => ["model", "Summarized", textBlock(e.text), usageNote(e.usage, e.reused && "reused")],
  tool_called: (e) => ["tool", `Called ${e.tool}`, field("Arguments", e.args)],
  tool_returned: (e) => [
    e.update.outcome === "failed" ? "failure" : "tool",
    `Returned: ${e.status}`,
    contentField("Result", e.content),
    errorField(e.error),
  ],
  approval_requested: (e) => [
    "approval",
    `Asked to run ${e.tool}`,
    field("Arguments", e.args),
    boundField(e),
    note(`Id ${e.id}`),
  ],
  approval_decided: (e) => [
    "approval",
    `${e.approved ? "Approved" : "Denied"}${e.by ? ` by ${e.by}` : ""}`,
    field("Reason", e.reason),
  ],
  message_sent: (e) => ["message", `Sent to ${e.to}`, textBlock(e.data)],
  message_awaited: (e) => ["message", "Waited for a message", untilNote(e, e.timeout), note(`Effect ${e.ordinal}`)],
  message_received: (e) =>
    e.sent == null
      ? ["message", "The wait timed out"]
      : ["message", `Received from ${e.sender ?? "outside"}`, textBlock(e.data)],
};

const ending = (e) => [e.error ? "failure" : "", `Ended: ${e.status}`, errorField(e.error)];

class Details {
  panel = byId("details");
  lane = null;

  constructor(onClose) {
    this.onClose = onClose;
    this.panel.addEventListener("keydown", (event) => event.key === "Escape" && onClose());
  }

  /** With a span, it opens at that span's event. */
  open(lane, span) {
    this.lane = lane;
    this.panel.hidden = !lane;
    if (!lane) return;
    const chosen = lane.events.findIndex((event) => event.seq >= (span?.startSeq ?? 0));
    this.next = chosen < EVENTS_AT_ONCE ? 0 : chosen;
    this.limit = this.next + EVENTS_AT_ONCE;
    const more = (text, onclick) => el("button", { className: "more", onclick }, text);
    this.badge = el("span");
    this.facts = el("span", { className: "muted" });
    this.list = el("div");
    this.more = more("Show more", () => ((this.limit += EVENTS_AT_ONCE), this.update()));
    const name = el("h2", {}, lane.path || lane.name);
    this.panel.replaceChildren(
      el("button", { className: "close", ariaLabel: "Close", onclick: this.onClose }, "\u00d7"),
      el("div", { className: "summary" }, name, el("p", {}, this.badge, " ", this.facts)),
      this.next ? more("Show from the start", () => this.open(lane)) : "",
      this.list,
      this.more,
    );
    const place = chosen - this.next;
    this.update();
    const section = span && this.list.children[place];
    section?.classList.add("chosen");
    this.panel.scrollTop = section ? section.offsetTop - 80 : 0;
  }

  /** It only appends, so that a live run does not disturb whoever is reading. */
  update() {
    const { lane } = this;
    if (!lane) return;
    const took = lane.end < Infinity && duration(lane.end - lane.start);
    this.badge.className = `badge ${lane.statusLabel}`;
    setText(this.badge, lane.statusLabel);
    setText(this.facts, withDots(lane.type, took, usageText(lane.usage)));
    for (; this.next < Math.min(this.limit, lane.events.length); this.next++) {
      const event = lane.events[this.next];
      const [className, heading, ...blocks] = DESCRIPTIONS[event.kind]?.(event) ?? ["", event.kind, textBlock(event)];
      const title = `Event ${event.seq}, ${timeText(event.time)}`;
      const time = el("time", { title }, `+${duration(Math.max(event.time - lane.start, 0))}`);
      this.list.append(el("section", { className }, el("h3", {}, el("span", {}, heading), time), ...blocks));
    }
    this.more.hidden = this.next >= lane.events.length;
  }
}
