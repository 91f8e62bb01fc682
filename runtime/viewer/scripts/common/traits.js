// What the server knows about each kind of agent.

/** @import { Traits } from "./types.js" */
import { byId } from "./dom.js";

/** @type {Record<string, Traits>} */
const TRAITS = JSON.parse(byId("traits").textContent);

/**
 * A run or a tool call has none.
 * @param {string} kind
 * @returns {Traits}
 */
export const traitsOf = (kind) => TRAITS[kind] ?? {};
