// Elements. Strings only ever become text nodes: nothing on this page parses markup.

/** @typedef {Node | string | null | undefined | false} Child */

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} id */
export const inputById = (id) => /** @type {HTMLInputElement} */ (byId(id));

// Escaped, as on the terminal, since they could hide or reorder text and disguise a call. CRLF is left as a line break.
// biome-ignore lint/suspicious/noControlCharactersInRegex: these are what it looks for
const CONTROLS = /\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]/g;

/** @param {string} character */
function escaped(character) {
  const code = character.charCodeAt(0).toString(16);
  return character === "\r" ? "\\r" : code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`;
}

/** @param {string} text */
export const inert = (text) => text.replace(CONTROLS, escaped);

/**
 * Replaces an element's children.
 * @template {Element} E
 * @param {E} element
 * @param {Child[]} children
 */
export function fill(element, ...children) {
  element.replaceChildren(...children.flatMap((child) => (typeof child === "string" ? inert(child) : child || [])));
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {Partial<HTMLElementTagNameMap[K]> | string} properties Or just its class.
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[K]}
 */
export function el(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, typeof properties === "string" ? { className: properties } : properties);
  if (element.title) element.title = inert(element.title);
  return fill(element, ...children);
}

/** @param {string} tag @param {Record<string, string | number>} attributes @param {Child[]} children */
export function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  return fill(element, ...children);
}

/**
 * Leaves equal text alone, so that a live update does not undo a selection.
 * @param {Element} element
 * @param {string} text
 */
export function setText(element, text) {
  const shown = inert(text);
  if (element.textContent !== shown) element.textContent = shown;
}

/**
 * Hides the element while it has no text.
 * @param {HTMLElement} element
 * @param {string} text
 */
export function setNotice(element, text) {
  setText(element, text);
  element.hidden = !text;
}

/** @type {WeakMap<Element, unknown>} */
const versions = new WeakMap();

/**
 * Fills an element only if `version` has changed.
 * @param {Element} element
 * @param {unknown} version
 * @param {() => Child[]} make
 */
export function render(element, version, make) {
  if (versions.has(element) && versions.get(element) === version) return;
  versions.set(element, version);
  fill(element, ...make());
}

/** @param {string} text @param {(event: MouseEvent) => unknown} onclick */
export const button = (text, onclick, className = "") => el("button", { type: "button", className, onclick }, text);

/** @param {string} status */
export const badge = (status, text = status) => el("span", `badge ${status}`, text);

/** @param {Child} text */
export const note = (text) => (text ? el("p", "muted", text) : null);

/** @param {string} text @param {HTMLElement} control */
export const labelled = (text, control) => el("label", "labelled", el("span", {}, text), control);

/** @param {[value: string, text: string][]} pairs */
export const options = (pairs) => pairs.map(([value, text]) => el("option", { value }, text));

/**
 * Each cell is labelled, since a narrow window shows a row as a card.
 * @param {string[]} columns
 * @param {Child[]} cells
 */
export function tableRow(columns, cells) {
  const row = el("tr");
  for (const [index, cell] of cells.entries()) row.appendChild(el("td", {}, cell)).dataset.label = columns[index];
  return row;
}

/** @param {string[]} columns @param {HTMLElement} body */
export const table = (columns, body) =>
  el("table", {}, el("thead", {}, el("tr", {}, ...columns.map((name) => el("th", {}, name)))), body);

/** @param {string} text */
export function setTitle(text) {
  document.title = `${inert(text)} · tellask`;
}
