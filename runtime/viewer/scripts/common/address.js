// The address's fragment says what the page shows, with its filters, so that a reload or a link shows the same.

/** @typedef {Record<string, string | number | null | undefined>} Parameters */

/** @param {string} name */
export const parameter = (name) => new URLSearchParams(location.hash.slice(1)).get(name) ?? "";

/**
 * Leaves out what is empty.
 * @param {Parameters} parameters
 */
export const query = (parameters) =>
  String(
    new URLSearchParams(Object.entries(parameters).flatMap(([name, value]) => (value ? [[name, `${value}`]] : []))),
  );

/** @param {Parameters} parameters */
export const href = (parameters) => `#${query(parameters)}`;

/**
 * Changes the address without leaving the view.
 * @param {Parameters} changes
 */
export function remember(changes) {
  history.replaceState(
    null,
    "",
    href({ ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))), ...changes }),
  );
}
