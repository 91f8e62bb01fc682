// Who decides. The host's `authorize` may name the caller. Otherwise the page asks once, and takes their word for it.

import { ask } from "./dialogs.js";
import { byId, el, labelled, note, setNotice } from "./dom.js";
import { Stored } from "./storage.js";

const given = new Stored("localStorage", "name");
let hostsName = "";

/** @param {string | null} name */
export function setHostsName(name) {
  hostsName = name ?? "";
  setNotice(byId("person"), hostsName || given.value);
  byId("person").ariaDisabled = hostsName ? "true" : null;
}

export async function askForName() {
  if (hostsName) return;
  const input = el("input", { value: given.value, required: true, pattern: ".*\\S.*", maxLength: 100 });
  const content = [note("The log records this name with each decision of yours."), labelled("Your name", input)];
  if (await ask("Who is deciding?", content, "Continue", "primary")) given.value = input.value.trim();
  setHostsName(hostsName);
}

/** Empty if they would not say. */
export async function personsName() {
  if (!given.value) await askForName();
  return hostsName || given.value;
}
