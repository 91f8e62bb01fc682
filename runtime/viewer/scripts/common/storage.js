// The browser's storage, for this server alone. Where it is turned off, a value lasts until the page is loaded again.

export const BASE = location.origin + location.pathname.replace(/\/?$/, "/");

export class Stored {
  #value = "";

  /** @param {"sessionStorage" | "localStorage"} where @param {string} name */
  constructor(where, name) {
    this.where = where;
    this.key = `tellask ${name} ${BASE}`;
  }

  get value() {
    try {
      return window[this.where].getItem(this.key) ?? this.#value;
    } catch {
      return this.#value;
    }
  }

  set value(text) {
    this.#value = text;
    try {
      window[this.where].setItem(this.key, text);
    } catch {
      // See above.
    }
  }
}
