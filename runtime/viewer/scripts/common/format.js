// Numbers, times and values as text.

/** @import { Usage } from "./types.js" */

/** @param {number} value @param {number} min @param {number} max */
export const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

/** @param {number} value */
export const number = (value) => value.toLocaleString("en");

/** @param {number} value @param {string} noun */
export const count = (value, noun, plural = `${noun}s`) => `${number(value)} ${value === 1 ? noun : plural}`;

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 0.9995) return `${+(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
  if (seconds < 59.95) return `${+seconds.toFixed(seconds < 10 ? 2 : 1)} s`;
  const whole = Math.round(seconds);
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  if (whole < 86400) return `${Math.floor(whole / 3600)} h ${Math.floor((whole % 3600) / 60)} min`;
  return `${Math.floor(whole / 86400)} d ${Math.floor((whole % 86400) / 3600)} h`;
}

const CLOCK = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });

/** @param {number} time */
export const clock = (time) => CLOCK.format(time * 1000);

/** @param {number} time */
export const timeText = (time) => new Date(time * 1000).toLocaleString();

/** @param {number} cost */
export const costText = (cost) => `${cost < 10 ? +cost.toPrecision(4) : cost.toFixed(2)}`;

/** @param {Partial<Usage>} usage */
export function usageText({ input_tokens: input = 0, output_tokens: output = 0, cost = 0 }) {
  const tokens = input || output ? `${count(input, "token")} in, ${number(output)} out` : "";
  return withDots(tokens, cost && `cost ${costText(cost)}`);
}

/** @param {unknown[]} parts */
export const withDots = (...parts) => parts.filter(Boolean).join(" · ");

/** @param {unknown} value */
export const jsonText = (value) => JSON.stringify(value ?? null, null, 2);

/** @param {unknown} value */
export const asText = (value) => (typeof value === "string" ? value : jsonText(value));

/** @param {string} text @param {number} length */
export const shortened = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

const INVISIBLE = /[\x7f-\x9f\p{Cf}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}]/gu;

/**
 * Characters that take no room become escapes, so that two arguments which differ look different. JSON keeps its value.
 * @param {string} text
 */
export const visible = (text) =>
  text.replace(INVISIBLE, (found) =>
    found.replace(/./gs, (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`),
  );
