// The topologies that are served: one of them drawn, and a form that starts a run or a chat. It follows their changes.

/** @import { Topology } from "../common/types.js" */
import { href, parameter, remember } from "../common/address.js";
import { getTopologies, poll, post, randomId } from "../common/api.js";
import { field } from "../common/blocks.js";
import { button, el, labelled, note, options, render } from "../common/dom.js";
import { Draft, needsJson } from "../common/draft.js";
import { drawing } from "./drawing.js";

/** @param {AbortSignal} signal */
export function topologiesView(signal) {
  /** @type {Topology[]} */
  let topologies = [];
  let shown = "";
  const picker = el("select", { ariaLabel: "Topology" });
  const picture = el("div", { className: "picture", tabIndex: 0, role: "region", ariaLabel: "Drawing" });
  const [schema, entities] = [el("div"), el("div", "stack")];
  const session = el("input", { placeholder: "A new one" });
  const start = el("button", "primary", "Start run");
  const draft = new Draft("Input", [start], async (input, key) => {
    start.ariaDisabled = "true";
    const body = { topology: picker.value, session: session.value || null, input };
    const run = await post("runs", body, key).finally(() => start.removeAttribute("aria-disabled"));
    if (!signal.aborted) location.hash = href({ session: run.session });
  });
  draft.mayBeEmpty = true;
  const chat = button("Open a chat", () => {
    location.hash = href({ session: session.value || `chat-${randomId()}`, topology: picker.value });
  });
  const starter = el(
    "div",
    { className: "stack", hidden: true },
    el("h2", {}, "Run it"),
    draft.element,
    labelled("Session", session),
    el("div", "buttons", chat, note("Each message is a run.")),
    schema,
  );

  function show() {
    const names = topologies.map(({ name }) => name);
    render(picker, JSON.stringify(names), () => options(names.map((name) => [name, name])));
    // What has been typed for one topology must not start another, if a restart of the server has taken the first away.
    const wanted = parameter("topology") || (draft.isEmpty ? "" : shown);
    const topology = wanted ? topologies.find(({ name }) => name === wanted) : topologies.at(0);
    shown = topology?.name ?? wanted;
    const version = JSON.stringify(topology ?? wanted);
    const lack = wanted ? `No topology "${wanted}" is served.` : "There is no topology that you may read.";
    picker.value = topology?.name ?? "";
    starter.hidden = !topology?.root;
    draft.expect(needsJson(topology?.input_schema));
    render(picture, version, () => [topology ? drawing(topology) : el("p", "empty", lack)]);
    render(schema, version, () => [field("The input's schema", topology?.input_schema)]);
    render(entities, version, () => {
      const links = (topology?.entities ?? []).map(({ name: entity }) =>
        el("a", { className: "button", href: href({ view: "entities", topology: topology?.name, entity }) }, entity),
      );
      return links.length ? [el("h2", {}, "Its entities"), el("div", "buttons", ...links)] : [];
    });
  }

  picker.onchange = () => {
    remember({ topology: picker.value });
    show();
  };
  poll(signal, async (signal) => {
    topologies = await getTopologies(signal);
    show();
  });
  const legend = el("span", "muted", "A dashed arrow is one that an agent may choose to follow.");
  return [el("div", "toolbar", picker, legend), el("div", "split", picture, el("aside", "stack", starter, entities))];
}
