// The token that a server may need, and the header in which it goes.

import { byId, inputById, setText } from "./dom.js";
import { Stored } from "./storage.js";

const token = new Stored("sessionStorage", "token");
const header = new Stored("sessionStorage", "header");

/** @type {Promise<void> | null} */
let asking = null;

/** @returns {Record<string, string>} */
export function credentials() {
  if (!token.value) return {};
  const name = header.value || "Authorization";
  return { [name]: name.toLowerCase() === "authorization" ? `Bearer ${token.value}` : token.value };
}

/**
 * @param {string} cause What the server said.
 * @param {string} challenge Its WWW-Authenticate, which may name a `header`.
 */
export function askForToken(cause, challenge) {
  asking ??= new Promise((resolve) => {
    setText(byId("login-cause"), `It said: ${cause}`);
    setText(byId("login-hint"), token.value ? "That token was refused." : "It is kept in this tab only.");
    inputById("header").value = header.value || (/\bheader="([\w-]+)"/.exec(challenge)?.[1] ?? "Authorization");
    byId("login").hidden = false;
    byId("token").focus();
    byId("login").onsubmit = (event) => {
      event.preventDefault();
      [token.value, header.value] = [inputById("token").value.trim(), inputById("header").value];
      inputById("token").value = "";
      byId("login").hidden = true;
      asking = null;
      resolve();
    };
  });
  return asking;
}
