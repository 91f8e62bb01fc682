// The text that models are streaming. It is not in the log, and gives way to what is.

/** @import { Lane, Run, Span } from "../timeline/lane.js" */
/** @import { LogEvent } from "../common/types.js" */
import { el, setNotice, setText } from "../common/dom.js";

const MAX_SHOWN = 3;

class Stream {
  /** @type {Record<string, string>} */ received = { token: "", reasoning_token: "" };
  reasoning = el("pre", "prose muted");
  text = el("pre", "prose");

  /** @param {Lane} lane @param {Span | undefined} span @param {boolean} isWhole Whether it was heard from its start. */
  constructor(lane, span, isWhole) {
    this.span = span;
    this.gap = isWhole ? "" : "…";
    this.element = el("div", "reply streaming", el("h4", {}, lane.name), this.reasoning, this.text);
  }

  draw() {
    const { token, reasoning_token: reasoning } = this.received;
    setNotice(this.reasoning, reasoning && this.gap + reasoning);
    setText(this.text, token && (reasoning ? "" : this.gap) + token);
  }
}

export class Streams {
  element = el("div", "streams");
  /** @type {Map<Lane, Stream>} */ streams = new Map();
  connectedAt = 0;

  /**
   * What was streamed before this seq did not come by this connection.
   * @param {number} seq
   */
  restart(seq) {
    this.connectedAt = seq;
    this.streams.clear();
    this.element.replaceChildren();
  }

  /** @param {Run | null} run @param {LogEvent} token */
  add(run, token) {
    const lane = run?.id === token.run && run.lanes.get(token.branch);
    if (!lane) return;
    const span = lane.spans.at(-1);
    let stream = this.streams.get(lane);
    if (!stream || stream.span !== span) {
      stream?.element.remove();
      stream = new Stream(lane, span, (span ?? lane).startSeq > this.connectedAt);
      this.streams.set(lane, stream);
    }
    stream.received[token.kind] += token.text;
  }

  /** The last reply stays in sight while its run goes on, until there is another. */
  draw() {
    for (const [lane, { span, element }] of this.streams) {
      const hasEnded = span?.closing && (span.failed || this.streams.size > 1 || lane.status === "waiting");
      if (!hasEnded && lane.run.status === "running") continue;
      element.remove();
      this.streams.delete(lane);
    }
    for (const stream of [...this.streams.values()].slice(0, MAX_SHOWN)) {
      if (!stream.element.parentNode) this.element.append(stream.element);
      stream.draw();
    }
  }
}
