// The list of entities, kept fresh, and a form that opens one by its key, whether or not it has had a message.

/** @import { Address } from "../common/types.js" */
import { href, parameter, query, remember } from "../common/address.js";
import { get, getTopologies, poll } from "../common/api.js";
import { badge, button, el, options, render, table, tableRow } from "../common/dom.js";
import { number, timeText } from "../common/format.js";

const ENTITIES_AT_ONCE = 50;
const COLUMNS = ["Key", "Entity", "State", "Pending", "Failed", "Next due"];

/** @param {Address} address */
const entityHref = ({ topology, entity, key }) => href({ view: "entity", topology, entity, key });

/** @param {Address & Record<string, any>} info */
const row = (info) =>
  tableRow(COLUMNS, [
    el("a", { href: entityHref(info) }, info.key),
    `${info.topology} / ${info.entity}`,
    info.busy ? badge("running", "busy") : badge("queue", "idle"),
    number(info.pending),
    info.failed ? badge("failed", number(info.failed)) : "0",
    info.due == null ? "" : info.due ? timeText(info.due) : "now",
  ]);

/** @param {AbortSignal} signal */
export function entitiesView(signal) {
  const kind = el("select", { ariaLabel: "Entity" });
  const key = el("input", { placeholder: "Key", ariaLabel: "Key", required: true });
  const rows = el("tbody", { id: "listed" });
  const empty = el("p", { className: "empty", hidden: true });
  let next = "";
  const first = button("First", () => goTo({ after: "" }));
  const more = button("Next", () => goTo({ after: next }));

  const reload = poll(signal, async (signal) => {
    const kinds = (await getTopologies(signal)).flatMap((each) => each.entities.map(({ name }) => [each.name, name]));
    const asked = JSON.stringify([parameter("topology"), parameter("entity")]);
    /** @type {[string, string][]} */
    const choices = kinds.map((pair) => [JSON.stringify(pair), pair.join(" / ")]);
    render(kind, JSON.stringify(kinds), () =>
      options(kinds.length === 1 ? choices : [["", "All entities"], ...choices]),
    );
    kind.selectedIndex = Math.max(
      [...kind.options].findIndex(({ value }) => value === asked),
      0,
    );
    const [topology, entity] = JSON.parse(kind.value || "[]");
    const page = await get(
      `entities?${query({ topology, entity, after: parameter("after"), limit: ENTITIES_AT_ONCE })}`,
      signal,
    );
    render(rows, JSON.stringify(page), () => page.entities.map(row));
    empty.textContent = kinds.length
      ? "None has had a message yet. Open one by its key."
      : "No served topology has entities.";
    empty.hidden = page.entities.length > 0;
    next = page.next;
    [first.disabled, more.disabled] = [!parameter("after"), !next];
  });

  /** @param {Record<string, string>} changes */
  function goTo(changes) {
    remember(changes);
    reload();
  }
  kind.onchange = () => {
    const [topology = "", entity = ""] = JSON.parse(kind.value || "[]");
    kind.setCustomValidity("");
    goTo({ topology, entity, after: "" });
  };
  /** @param {Event} event */
  const onsubmit = (event) => {
    event.preventDefault();
    const [topology, entity] = JSON.parse(kind.value || "[]");
    if (entity) location.hash = entityHref({ topology, entity, key: key.value });
    kind.setCustomValidity(entity ? "" : "Choose the entity that has this key.");
    kind.reportValidity();
  };
  const open = el("span", "group", key, el("button", {}, "Open"));
  return [
    el("form", { className: "toolbar", onsubmit }, kind, open, el("span", "group end", first, more)),
    table(COLUMNS, rows),
    empty,
  ];
}
