// Calls to the server's API, relative to this page's address.

/** @import { LogEvent, Topology } from "./types.js" */
import { byId, setNotice } from "./dom.js";
import { parseJson } from "./json.js";
import { askForToken, credentials } from "./login.js";
import { BASE } from "./storage.js";

// The server sends a comment every 15 seconds, so a longer silence is a connection that died unnoticed.
const SILENCE_MS = 45000;
/** Tests set a shorter one. */
export const POLL_MS = /** @type {{ tellaskPollMs?: number }} */ (globalThis).tellaskPollMs ?? 1500;

export class Refusal extends Error {
  /** @param {string} message @param {number} status */
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

/** @param {number} ms */
export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/**
 * A browser resolves these two in a path, however they are escaped, and the request would go to another route.
 * @param {string} name
 */
export const isDots = (name) => name === "." || name === "..";

/** @param {string} name */
function segment(name) {
  if (isDots(name)) throw new Refusal(`a browser cannot reach what is named "${name}"`);
  return encodeURIComponent(name);
}

/** @param {string} session @param {string} action */
export const sessionPath = (session, action) => `sessions/${segment(session)}/${action}`;

/** @param {{ entity: string, key: string }} address */
export const entityPath = ({ entity, key }) => `entities/${segment(entity)}/${segment(key)}`;

/** @param {unknown} error */
export const explain = (error) => (error instanceof Refusal ? error.message : "The server cannot be reached");

/**
 * Says why the page is not up to date, or with no error that it is again.
 * @param {unknown} [error]
 */
export const reportConnection = (error) =>
  setNotice(byId("connection"), error ? `${explain(error)}. Trying again.` : "");

export const randomId = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(8)), (byte) => byte.toString(16).padStart(2, "0")).join("");

let clockSkew = 0;

export const serverTime = () => Date.now() / 1000 + clockSkew;

/**
 * Returns a successful response, asking for a token as often as that takes. Any other throws a `Refusal`.
 * @param {string} path @param {RequestInit} options
 */
export async function request(path, options = {}) {
  for (;;) {
    const sent = credentials();
    const response = await fetch(BASE + path, {
      ...options,
      headers: { ...options.headers, ...sent },
      cache: "no-store",
    });
    const skew = (Date.parse(response.headers.get("Date") ?? "") - Date.now()) / 1000;
    clockSkew = Math.abs(skew) > 3 ? skew : 0; // The header has only whole seconds.
    if (response.ok) return response;
    const refusal = await response.json().catch(() => null);
    const message = refusal?.error?.message ?? `The server answered ${response.status}`;
    if (response.status !== 401) throw new Refusal(message, response.status);
    const isCurrent = JSON.stringify(sent) === JSON.stringify(credentials());
    if (isCurrent) await askForToken(message, response.headers.get("WWW-Authenticate") ?? "");
  }
}

/** @param {string} path @param {AbortSignal} [signal] */
export const get = async (path, signal) => parseJson(await (await request(path, { signal })).text());

/** @param {string} path @param {object} body @param {string} [key] An idempotency key. */
export async function post(path, body, key) {
  const headers = { "Content-Type": "application/json", ...(key && { "Idempotency-Key": key }) };
  return parseJson(await (await request(path, { method: "POST", body: JSON.stringify(body), headers })).text());
}

/**
 * All that are served, which a restart of the server may change.
 * @param {AbortSignal} signal
 */
export async function getTopologies(signal) {
  /** @type {Topology[]} */
  const topologies = [];
  for (let offset = 0; offset != null; ) {
    const page = await get(`topologies?offset=${offset}`, signal);
    topologies.push(...page.topologies);
    offset = page.next;
  }
  return topologies;
}

/**
 * Keeps a view fresh while its tab is in sight. The function that it returns loads again at once, in place of any load
 * under way, so that an old answer never follows a new one.
 * @param {AbortSignal} signal @param {(signal: AbortSignal) => Promise<void>} load
 */
export function poll(signal, load) {
  let round = new AbortController();
  async function again() {
    round.abort();
    round = new AbortController();
    const over = AbortSignal.any([signal, round.signal]);
    for (let isFirst = true; !over.aborted; isFirst = false) {
      try {
        if (isFirst || !document.hidden) await load(over);
        if (!over.aborted) reportConnection();
      } catch (error) {
        if (!over.aborted) reportConnection(error);
      }
      await pause(POLL_MS);
    }
  }
  again();
  return () => void again();
}

/**
 * Calls `onEvent` for each of a stream's events until it ends. An EventSource would do, if it could send a token.
 * @param {Response} response @param {(event: LogEvent) => void} onEvent
 */
export async function readStream(response, onEvent) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (reader) {
    const watchdog = setTimeout(() => reader.cancel(), SILENCE_MS);
    const { done, value } = await reader.read().finally(() => clearTimeout(watchdog));
    if (done) return;
    const lines = value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop() ?? "";
    for (const line of lines) if (line.startsWith("data: ")) onEvent(parseJson(line.slice(6)));
  }
}
