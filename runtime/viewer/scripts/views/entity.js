// One entity: its state, mailbox, timers and failed messages, and a box to tell or ask it.

/** @import { Message } from "./messages.js" */
import { parameter, query } from "../common/address.js";
import { entityPath, get, getTopologies, poll, post, Refusal, serverTime } from "../common/api.js";
import { textBlock, titled, valueBlock } from "../common/blocks.js";
import { act, ask, notify } from "../common/dialogs.js";
import { button, el, fill, labelled, note, render, setTitle } from "../common/dom.js";
import { Draft, needsJson } from "../common/draft.js";
import { jsonText } from "../common/format.js";
import { MessageList } from "./messages.js";
import { sessionLink } from "./sessions.js";

/** An ask holds one of the browser's few connections. */
const ASK_SECONDS = 60;

/** @param {AbortSignal} signal */
export function entityView(signal) {
  const [topology, entity, key] = ["topology", "entity", "key"].map(parameter);
  const path = (action = "") => `${entityPath({ entity, key })}${action && `/${action}`}?${query({ topology })}`;
  setTitle(`${entity} ${key}`);

  /** @param {string} text @param {string} action @param {Message} message @param {object} body */
  const control = (text, action, message, body, isFinal = true) => {
    const command = async () => {
      if (isFinal && !(await ask(`${text} this message?`, [textBlock(message.data, "", 600)], `${text} it`))) return;
      const { removed = true } = await post(path(action), body);
      if (!removed) notify("That message had already gone.");
      reload();
    };
    return button(text, (event) => act(event.target, action, command), isFinal ? "danger" : "");
  };
  /** @param {Message} each */
  const unschedule = (each) => [each.name && control("Unschedule", "unschedule", each, { name: each.name })];
  const [mailbox, timers] = [new MessageList("Mailbox", unschedule), new MessageList("Timers", unschedule)];
  const failed = new MessageList("Failed", (each) => [
    control("Resend", "resend", each, { id: each.id }, false),
    control("Discard", "discard", each, { id: each.id }),
  ]);

  const after = el("input", { type: "number", min: "0", step: "any" });
  const [cron, name] = [el("input", { placeholder: "0 9 * * *" }), el("input")];
  const answer = el("div", { role: "status" });
  const buttons = [
    el("button", { className: "primary", value: "tell" }, "Tell"),
    el("button", { value: "ask" }, "Ask"),
  ];
  const draft = new Draft("Message", buttons, async (message, idempotencyKey, action) => {
    const when = { after: after.value ? +after.value : null, cron: cron.value || null, name: name.value || null };
    if (action === "ask" && Object.values(when).some((each) => each != null)) {
      throw new Refusal("only a tell can be for later, or have a name");
    }
    fill(answer, action === "ask" && note("Waiting for the answer…"));
    const body = action === "ask" ? { message, timeout: ASK_SECONDS } : { message, ...when };
    const { output } = await post(path(action), body, idempotencyKey).finally(() => fill(answer));
    fill(answer, action === "ask" ? titled("Answer", valueBlock(output)) : note("It is in the mailbox."));
    after.value = cron.value = name.value = "";
    reload();
  });
  const fields = [labelled("After, in seconds", after), labelled("Cron, in UTC", cron), labelled("Name", name)];
  const later = el("details", {}, el("summary", {}, "Tell it later"), el("div", "fields", ...fields));
  const [state, link, schema] = [el("div"), el("span", "end"), el("div")];

  const reload = poll(signal, async (signal) => {
    const [now, pending, failures] = await Promise.all(
      ["", "pending", "failed"].map((each) => get(path(each), signal)),
    );
    const served = (await getTopologies(signal).catch(() => [])).find((each) => each.name === topology);
    const shape = served?.entities.find((each) => each.name === entity)?.input_schema;
    draft.expect(needsJson(shape));
    render(schema, jsonText(shape), () => [
      shape && el("details", {}, el("summary", {}, "The message's schema"), textBlock(shape)),
    ]);
    render(state, jsonText(now.state), () => [textBlock(now.state)]);
    render(link, now.session, () => [sessionLink(now.session, "Its runs and timeline")]);
    const isTimer = (/** @type {Message} */ each) => each.cron || each.due > serverTime();
    mailbox.update(
      pending.messages.filter((/** @type {Message} */ each) => !isTimer(each)),
      pending.more && !pending.messages.some(isTimer),
    );
    timers.update(pending.messages.filter(isTimer), pending.more);
    failed.update(failures.messages, failures.more);
  });

  const box = el("section", "panel", el("h2", {}, "Tell or ask"), draft.element, later, answer, schema);
  const stateBox = el("section", { className: "panel", ariaLabel: "State" }, el("h2", {}, "State"), state);
  return [
    el("div", "toolbar", el("h1", {}, `${entity} / ${key}`), el("span", "muted", topology), link),
    el(
      "div",
      "panels",
      el("div", "stack", box, stateBox),
      el("div", "stack", failed.element, timers.element, mailbox.element),
    ),
  ];
}
