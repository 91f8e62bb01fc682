// JSON whose numbers keep their digits. Whoever approves a call must see, and send back, what the tool will get.

const { rawJSON } = /** @type {{ rawJSON?: (source: string) => unknown }} */ (/** @type {unknown} */ (JSON));

/** An older browser cannot hold a number as it was written. */
export const keepsDigits = Boolean(rawJSON);

/** @param {number} value */
const isLarge = (value) => Math.abs(value) > Number.MAX_SAFE_INTEGER;

/** @param {string} text @param {(value: number, source?: string) => unknown} onNumber @returns {any} */
function parse(text, onNumber) {
  /** @type {(key: string, value: unknown, context?: { source: string }) => unknown} */
  const revive = (_key, value, context) => (typeof value === "number" ? onNumber(value, context?.source) : value);
  return JSON.parse(text, revive);
}

/** @param {number} value @param {string} [source] */
function asWritten(value, source) {
  if (rawJSON && source) return rawJSON(source);
  return isLarge(value) ? `about ${value.toPrecision(6)}; this browser cannot read all its digits` : value;
}

/** @param {any} target @param {any} exact */
function copyArguments(target, exact) {
  if (!target || typeof target !== "object") return;
  for (const key of Object.keys(target)) {
    if (key === "args" || key === "bound") target[key] = exact[key];
    else copyArguments(target[key], exact[key]);
  }
}

/**
 * An integer beyond 2**53 keeps its digits. So does each number in a call's arguments, where 5.0 must not become 5.
 * @param {string} text
 */
export function parseJson(text) {
  const parsed = /(^|[:,[])\s*-?\d{16}/.test(text)
    ? parse(text, (value, source) => (isLarge(value) ? asWritten(value, source) : value))
    : JSON.parse(text);
  if (text.includes('"args":')) copyArguments(parsed, parse(text, asWritten));
  return parsed;
}

/** @param {string} text */
const countKeys = (text) => [...text.matchAll(/"[^"\\]*(?:\\.[^"\\]*)*"(\s*:)?/g)].filter(([, colon]) => colon).length;

/**
 * For JSON that a person has typed, and that is only sent on. It goes as it was written, or else this throws.
 * @param {string} text
 */
export function parseTyped(text) {
  const parsed = parse(text, (value, source) => {
    if (isLarge(value) && !keepsDigits) throw new Error("this browser would round one of its numbers");
    return asWritten(value, source);
  });
  if (countKeys(text) !== countKeys(JSON.stringify(parsed))) throw new Error("an object has the same key twice");
  return parsed;
}
