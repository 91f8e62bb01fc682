// Each kind of event in words: prompts, answers, arguments, results, errors, usage and the state written.

/** @import { Child } from "./dom.js" */
/** @import { LogEvent, Usage } from "./types.js" */
import { contentField, errorField, field, textBlock, titled } from "./blocks.js";
import { el, note } from "./dom.js";
import { asText, count, duration, number, timeText, usageText, withDots } from "./format.js";

/** @typedef {[color: string, heading: string, ...blocks: Child[]]} Description */

/** @param {Usage} usage @param {unknown[]} more */
const usageNote = (usage, ...more) => note(withDots(usageText(usage), ...more));

/** @param {string} key @param {unknown} value */
const written = (key, value, how = "") => titled(`State written: ${key}${how}`, textBlock(value));

/** @param {LogEvent} event */
const boundField = ({ args, bound = args }) => (asText(bound) === asText(args) ? null : field("With defaults", bound));

/** @param {{ key: string, op: string, value: unknown }[]} changes */
function changesField(changes = []) {
  if (!changes.length) return null;
  return el("div", {}, ...changes.map(({ key, op, value }) => written(key, value, op === "set" ? "" : ` (${op})`)));
}

/** @param {LogEvent} e @param {number | null} seconds */
const untilNote = (e, seconds) => (seconds == null ? null : note(`Until ${timeText(e.time + seconds)}`));

/** @param {LogEvent} e */
const repeatNote = (e) => (e.repeat ? note("An earlier attempt has done this, so it is not done again") : null);

/**
 * For a message to an entity: its name, its schedule and its sender.
 * @param {Record<string, any>} message
 * @param {number | null} due
 */
export function messageNote({ name, cron, timezone, sender }, due) {
  const when = cron ? `At each tick of ${cron} (${timezone ?? "UTC"})` : due != null && `Due ${timeText(due)}`;
  return note(withDots(when, name && `Named ${name}`, sender && `From ${sender}`));
}

/** @param {LogEvent} e @returns {Description} */
const ending = (e) => [e.error ? "failure" : "", `Ended: ${e.status}`, errorField(e.error)];

/** @param {LogEvent} e An `approval_decided`. */
export function decisionText(e) {
  const verb = !e.approved ? "Denied" : "result" in e ? "Answered" : e.args ? "Edited and approved" : "Approved";
  return e.by ? `${verb} by ${e.by}` : verb;
}

/** @type {Record<string, (e: LogEvent) => Description>} */
const DESCRIPTIONS = {
  run_started: (e) => [
    "",
    e.message ? `Started by a message to ${e.message.entity}/${e.message.key}` : "Started",
    note(withDots(`Run ${e.run}`, e.tenant && `Tenant ${e.tenant}`)),
    e.message ? messageNote(e.message, e.message.due) : null,
    field("Input", e.input),
    field("Instruction", e.instruction),
    field("The conversation so far", e.history),
    field("The front end's tools", e.tools),
    changesField(e.changes),
  ],
  run_slept: (e) => ["time", "Fell asleep", note(e.released ? "It needs no process" : "It stays in its process")],
  trimmed: (e) => ["", `Removed the events up to ${number(e.through)}`],
  run_suspended: (e) => [e.error ? "failure" : "", `Stopped: ${e.status}`, errorField(e.error)],
  run_resumed: (e) => ["", e.retry_failed ? "Resumed, to retry what failed" : "Resumed"],
  run_finished: (e) => [...ending(e), field("Output", e.output), changesField(e.changes)],
  agent_started: (e) => ["", e.attempt > 1 ? `Attempt ${e.attempt}` : "Started"],
  agent_finished: (e) => [
    ...ending(e),
    field("Input", e.input),
    e.saved_as ? written(e.saved_as, e.output) : field("Output", e.output),
  ],
  fanned_out: (e) => ["", `Fanned out to ${count(e.count, "branch", "branches")}`],
  items_read: (e) => [
    "",
    e.items.length ? `Read ${count(e.items.length, "item")}, from item ${number(e.first)}` : "Read no item",
    note(withDots(e.total != null && `${count(e.total, "item")} expected in all`, e.last && "The source has ended")),
    field("Cursor", e.position.cursor),
  ],
  item_finished: (e) => [
    e.error ? "failure" : "",
    `Item ${number(e.index)} ${!e.error ? "completed" : e.child ? "failed" : "could not be read"}`,
    note(e.retried && "This replaces its earlier failure"),
    field("Input", e.input),
    field("Output", e.output),
    errorField(e.error),
  ],
  item_retried: (e) => ["", `Queued item ${number(e.index)} again`, field("Input", e.input)],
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
  model_replied: (e) => [
    "model",
    "Replied",
    contentField("Answer", e.content),
    usageNote(e.usage, e.finish, e.reused && "reused"),
  ],
  model_failed: (e) => [
    "failure",
    e.overflow ? "The request was too long" : e.retrying ? "The request failed, and is retried" : "The request failed",
    errorField(e.error),
    usageNote(e.usage),
  ],
  answer_rejected: (e) => ["failure", "The answer was sent back", field("Reason", e.reason)],
  nudged: (e) => ["", "Nudged", textBlock(e.text)],
  truncated: (e) => [
    "",
    "Cut results",
    ...e.limits.map((/** @type {[string, number]} */ [id, limit]) => note(`${id}: ${count(limit, "character")}`)),
  ],
  summarized: (e) => ["model", "Summarized", textBlock(e.text), usageNote(e.usage, e.reused && "reused")],
  tool_called: (e) => [
    "tool",
    `Called ${e.tool}`,
    field(e.edited ? "Arguments, as a person edited them" : "Arguments", e.args),
  ],
  tool_returned: (e) => [
    e.update.outcome === "failed" ? "failure" : "tool",
    `Returned: ${e.status}`,
    contentField("Result", e.content),
    errorField(e.error),
  ],
  approval_requested: (e) => [
    "approval",
    e.client ? `Asked the front end to run ${e.tool}` : `Asked to run ${e.tool}`,
    field("Arguments", e.args),
    boundField(e),
    note(`Id ${e.id}`),
  ],
  approval_decided: (e) => [
    "approval",
    decisionText(e),
    field("Arguments", e.args),
    e.result && contentField("Result", e.result),
    field("Reason", e.reason),
  ],
  message_sent: (e) => ["message", `Sent to ${e.to}`, textBlock(e.data)],
  message_awaited: (e) => ["message", "Waited for a message", untilNote(e, e.timeout), note(`Effect ${e.ordinal}`)],
  message_received: (e) =>
    e.sent == null
      ? ["message", "The wait timed out"]
      : ["message", `Received from ${e.sender ?? "outside"}`, textBlock(e.data)],
};

/** @param {LogEvent} event @returns {Description} */
export const describe = (event) => DESCRIPTIONS[event.kind]?.(event) ?? ["", event.kind, textBlock(event)];
