// Calls to the server's API, relative to this page's address, and the token that they may need.

const BASE = location.origin + location.pathname.replace(/\/?$/, "/");
const TOKEN_KEY = `tellask token ${BASE}`;
// The server sends a comment every 15 seconds, so a longer silence is a connection that died unnoticed.
const SILENCE_MS = 45000;
const RETRY_MS = 1000;

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const sessionPath = (session, action) => `sessions/${encodeURIComponent(session)}/${action}`;
const explain = (error) => (error.status ? error.message : "The server cannot be reached");

function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null; // Storage is turned off, so the token lasts until the page is loaded again.
  }
}

let token = withStorage((storage) => storage.getItem(TOKEN_KEY));
let login = null;
let clockSkew = 0;

const serverTime = () => Date.now() / 1000 + clockSkew;

function askForToken() {
  return (login ??= new Promise((resolve) => {
    setText(byId("login-hint"), token ? "That token was refused." : "It is kept in this tab only.");
    byId("login").hidden = false;
    byId("token").focus();
    byId("login").onsubmit = (event) => {
      event.preventDefault();
      token = byId("token").value.trim();
      byId("login").reset();
      byId("login").hidden = true;
      login = null;
      resolve();
      withStorage((storage) => storage.setItem(TOKEN_KEY, token));
    };
  }));
}

/** Returns a successful response, asking for a token as often as that takes. A refusal throws, with its `status`. */
async function request(path, options = {}) {
  for (;;) {
    const headers = { ...options.headers, ...(token && { Authorization: `Bearer ${token}` }) };
    const response = await fetch(BASE + path, { ...options, headers, cache: "no-store" });
    const skew = (Date.parse(response.headers.get("Date")) - Date.now()) / 1000;
    clockSkew = Math.abs(skew) > 3 ? skew : 0; // The header has only whole seconds.
    if (response.ok) return response;
    const refusal = await response.json().catch(() => null);
    const message = refusal?.error?.message ?? `The server answered ${response.status}`;
    if (response.status !== 401) throw Object.assign(new Error(message), { status: response.status });
    await askForToken();
  }
}

function post(path, body = {}, headers = {}) {
  headers = { "Content-Type": "application/json", ...headers };
  return request(path, { method: "POST", body: JSON.stringify(body), headers });
}

/** Calls `onEvent` for each of a stream's events until it ends. An EventSource would do, if it could send a token. */
async function readStream(response, onEvent) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const watchdog = setTimeout(() => reader.cancel(), SILENCE_MS);
    const { done, value } = await reader.read().finally(() => clearTimeout(watchdog));
    if (done) return;
    const lines = value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: ")) onEvent(parseJson(line.slice(6)));
  }
}
