// Elements, and values as text. Strings only ever become text nodes: nothing on this page parses markup.

const byId = (id) => document.getElementById(id);
const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

// Escaped, as on the terminal, since they could hide or reorder text and disguise a call. CRLF is left as a line break.
const CONTROLS = /\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]/g;

function escaped(character) {
  const code = character.charCodeAt(0).toString(16);
  return character === "\r" ? "\\r" : code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
}

const inert = (child) => (typeof child === "string" ? child.replace(CONTROLS, escaped) : child);

function el(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter((child) => child != null).map(inert));
  if (properties.title) element.title = inert(properties.title);
  return element;
}

/** Leaves equal text alone, so that a live update does not undo a selection. */
function setText(element, text) {
  const shown = inert(text);
  if (element.textContent !== shown) element.textContent = shown;
}

function setNotice(id, text) {
  setText(byId(id), text);
  byId(id).hidden = !text;
}

const count = (number, noun, plural = `${noun}s`) => `${number.toLocaleString("en")} ${number === 1 ? noun : plural}`;

function duration(seconds) {
  if (seconds < 0.9995) return `${+(seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
  if (seconds < 59.95) return `${+seconds.toFixed(seconds < 10 ? 2 : 1)} s`;
  const whole = Math.round(seconds);
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  if (whole < 86400) return `${Math.floor(whole / 3600)} h ${Math.floor((whole % 3600) / 60)} min`;
  return `${Math.floor(whole / 86400)} d ${Math.floor((whole % 86400) / 3600)} h`;
}

const CLOCK = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const clock = (time) => CLOCK.format(time * 1000);

function usageText({ input_tokens: input = 0, output_tokens: output = 0, cost = 0 }) {
  const tokens = input || output ? `${count(input, "token")} in, ${output.toLocaleString("en")} out` : "";
  return withDots(tokens, cost && `cost ${cost < 10 ? +cost.toPrecision(4) : cost.toFixed(2)}`);
}

const withDots = (...parts) => parts.filter(Boolean).join(" · ");
const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));

/** An integer beyond 2**53 keeps its digits: whoever approves a call must see the id that the tool will get. */
function parseJson(text) {
  if (!JSON.rawJSON || !/(^|[:,[])\s*-?\d{16}/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (key, value, { source }) =>
    typeof value === "number" && Math.abs(value) > Number.MAX_SAFE_INTEGER ? JSON.rawJSON(source) : value,
  );
}
