// Values as blocks of the page: text, JSON, errors, a model's content and a call's arguments.

/** @import { Child } from "./dom.js" */
/** @import { Failure } from "./types.js" */
import { button, el, fill, note } from "./dom.js";
import { asText, count, jsonText, visible } from "./format.js";

const CHARACTERS_AT_ONCE = 20000;
const INLINE_IMAGE = /^data:image\/(png|jpeg|gif|webp);base64,/i;
const CHARACTERS_PER_LINE = 40;
const LONG_VALUE = 120;

/** @param {unknown} value */
export function textBlock(value, className = "", limit = CHARACTERS_AT_ONCE) {
  const text = asText(value);
  const start = text
    .slice(0, limit)
    .split("\n", Math.ceil(limit / CHARACTERS_PER_LINE))
    .join("\n");
  if (start === text) return el("pre", className, text);
  const more = button(`Show all ${count(text.length, "character")}`, () => fill(block, text));
  /** @type {HTMLElement} */
  const block = el("pre", className, start, "…\n", more);
  return block;
}

/**
 * Text as prose, and any other value as JSON.
 * @param {unknown} value
 */
export const valueBlock = (value, limit = CHARACTERS_AT_ONCE) =>
  typeof value === "string" ? textBlock(value, "prose", limit) : textBlock(value, "", limit);

/** @param {string} title @param {Child[]} blocks */
export const titled = (title, ...blocks) => el("div", {}, el("h4", {}, title), ...blocks);

/** @param {string} title @param {unknown} value */
export const field = (title, value) => (value == null || value === "" ? null : titled(title, textBlock(value)));

/** @param {Failure} error */
export const causeText = (error) => `${error.type}: ${error.message}`;

/** @param {Failure | undefined} error */
export function errorField(error) {
  if (!error) return null;
  const text = [causeText(error), error.traceback ?? ""].join("\n\n").trim();
  return field(error.branch ? `Error in ${error.branch}` : "Error", text);
}

/** @param {string} title @param {any[]} parts */
export function contentField(title, parts) {
  const blocks = parts.map((part) => {
    if (part.type === "text") return field(title, part.text);
    if (part.type === "tool_call") return titled(`Calls ${part.name}`, textBlock(part.arguments));
    if (part.type === "document") return field("Document", part.name ?? part.url?.slice(0, 200) ?? part.media_type);
    if (part.type !== "image") return note(`A part that only ${part.protocol} reads`);
    const source = part.url ?? `data:${part.media_type};base64,${part.data}`;
    // Fetching an address that a model or a tool chose would tell its owner who reads this page.
    if (!INLINE_IMAGE.test(source)) return field("Image, not loaded", part.url ?? part.media_type);
    return titled("Image", el("img", { src: source, alt: "An image in the message" }));
  });
  return el("div", {}, ...blocks);
}

/**
 * Every argument in full, as the tool gets it. The long ones come first, so that the short ones are by the buttons.
 * @param {Record<string, unknown> | null} args As the model gave them.
 * @param {Record<string, unknown> | null} [bound] With their defaults.
 */
export function argumentList(args, bound) {
  const given = args ?? {};
  const rows = Object.entries({ ...given, ...bound }).map(([name, value]) => {
    const text = jsonText(value);
    const isLong = text.length > LONG_VALUE;
    const original = Object.hasOwn(given, name) ? jsonText(given[name]) : null;
    const remark = original === null ? "default" : original !== text && `The model wrote ${visible(original)}`;
    const shown = el("pre", {}, visible(isLong ? asText(value) : text));
    return el("div", isLong ? "long" : "", el("dt", {}, visible(name)), el("dd", {}, shown, note(remark)));
  });
  rows.sort((a, b) => b.className.length - a.className.length);
  return rows.length ? el("dl", "arguments", ...rows) : note("It has no arguments.");
}
