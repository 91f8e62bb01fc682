// The controls of a served run: a form for each thing that it waits for, and the buttons in the header.

const MAX_FORMS = 20;

class Controls {
  forms = new Map();
  composing = false;

  constructor(session) {
    this.session = session;
    const button = (text, when, onclick, className = "") => el("button", { when, onclick, className }, text);
    const unfinished = ["running", "waiting", "paused", "interrupted"];
    const cancel = (event) => confirm("Cancel this run? It cannot be resumed.") && this.act(event.target, "cancel");
    this.buttons = [
      button("Message", unfinished, () => (this.composing = !this.composing)),
      button("Pause", ["running"], (event) => this.act(event.target, "pause")),
      button("Resume", ["paused", "interrupted", "failed"], (event) => this.act(event.target, "resume")),
      button("Cancel run", unfinished, cancel, "danger"),
    ];
    this.rest = el("p", { className: "muted" });
    byId("actions").replaceChildren(...this.buttons);
    byId("waits").replaceChildren();
  }

  /** Forms that stay are left as they are, with whatever has been typed into them. */
  update(layout) {
    const status = layout.lastRun?.status;
    for (const button of this.buttons) button.hidden = !button.when.includes(status);
    const wanted = new Map(this.composing && !ENDED.has(status) ? [["compose", () => this.messageForm(null)]] : []);
    for (const span of layout.open.values()) {
      if (span.kind === "approval") wanted.set(span, () => this.approvalForm(span.event));
      if (span.kind === "message") wanted.set(`to ${span.lane.agent}`, () => this.messageForm(span.lane.agent));
    }
    for (const [key, form] of this.forms) {
      if (wanted.has(key)) continue;
      form.remove();
      this.forms.delete(key);
    }
    for (const [key, make] of wanted) {
      if (this.forms.has(key) || (this.forms.size >= MAX_FORMS && key !== "compose")) continue;
      this.forms.set(key, make());
      byId("waits").append(this.forms.get(key), this.rest);
    }
    setText(this.rest, `${(wanted.size - this.forms.size).toLocaleString("en")} more will follow these.`);
    if (wanted.size === this.forms.size) this.rest.remove();
    else if (!this.rest.isConnected) byId("waits").append(this.rest);
  }

  approvalForm({ id, tool, branch, args, bound }) {
    const reason = el("input", { placeholder: "Reason to deny", ariaLabel: "Reason to deny" });
    // The next form slides under the pointer, so the second half of a double click must not decide it.
    const once = (action) => (event) => (event.detail > 1 ? event.preventDefault() : action?.(event));
    const deny = el("button", { className: "danger", onclick: once() }, "Deny");
    const onclick = once((event) => this.act(event.target, "approve", { id }));
    const onsubmit = (event) => {
      event.preventDefault();
      this.act(deny, "deny", { id, reason: reason.value || null });
    };
    return el(
      "form",
      { className: "approval", onsubmit },
      el("div", {}, el("b", {}, tool), " needs approval", note(branch)),
      el("div", { className: "grow" }, textBlock(args), boundField({ args, bound })),
      el("button", { type: "button", className: "primary", onclick }, "Approve"),
      reason,
      deny,
    );
  }

  messageForm(agent) {
    const to = el("input", { placeholder: "To (optional)", ariaLabel: "To", value: agent ?? "", hidden: !!agent });
    const text = el("input", { className: "grow", placeholder: "Message", ariaLabel: "Message", required: true });
    const isJson = el("input", { type: "checkbox" });
    const send = el("button", { className: "primary" }, "Send");
    // Sending again after a lost answer repeats the key, so the message arrives once.
    let key = null;
    const onsubmit = async (event) => {
      event.preventDefault();
      let data = text.value;
      try {
        if (isJson.checked) data = parseJson(data);
      } catch (error) {
        return setNotice("refusal", `The message is not JSON: ${error.message}`);
      }
      key ??= crypto.getRandomValues(new Uint32Array(4)).join("-");
      if (await this.act(send, "send", { data, to: to.value || null }, { "Idempotency-Key": key })) {
        [key, text.value] = [null, ""];
      }
    };
    const heading = agent && el("div", {}, el("b", {}, agent), " waits for a message");
    const properties = { className: "message", onsubmit, oninput: () => (key = null) };
    return el("form", properties, heading, to, text, el("label", {}, isJson, "JSON"), send);
  }

  /** Returns whether the server accepted the command. Its effects arrive by the stream. */
  async act(button, action, body, headers) {
    button.disabled = true;
    setNotice("refusal", "");
    try {
      await post(sessionPath(this.session, action), body, headers);
      return true;
    } catch (error) {
      setNotice("refusal", `Could not ${action}: ${explain(error)}`);
      return false;
    } finally {
      button.disabled = false;
    }
  }
}
