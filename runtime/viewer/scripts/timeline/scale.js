// Maps times to places from 0 to 1. Idle stretches are shortened, so that hours of waiting leave room for the work.

/** @import { Layout } from "./layout.js" */

const IDLE_SHARE_EACH = 0.1;
const IDLE_SHARE_ALL = 0.5;

export class Scale {
  /** In order of time. Each goes `from` a time `to` another, and from the place `left` to `right`. */
  /** @type {{ from: number, to: number, left: number, right: number, isIdle: boolean }[]} */
  pieces = [];

  /** @param {Layout} layout @param {number} now @param {boolean} shorten */
  constructor(layout, now, shorten) {
    this.now = now;
    /** @type {number[][]} */
    const idle = [];
    for (const [from, to] of shorten ? [...layout.idle, ...(layout.isIdle ? [[layout.time, now]] : [])] : []) {
      const last = idle.at(-1);
      if (last?.[1] === from) last[1] = to;
      else if (to > from) idle.push([from, to]);
    }
    const busy = Math.max(now - layout.start - idle.reduce((sum, [from, to]) => sum + to - from, 0), 0.001);
    const longest = busy * Math.min(IDLE_SHARE_EACH, IDLE_SHARE_ALL / idle.length);
    let time = layout.start;
    let length = 0;
    /** @param {number} to @param {number} width @param {boolean} isIdle */
    const extend = (to, width, isIdle) => {
      if (to > time) {
        this.pieces.push({ from: time, to, left: length, right: length + width, isIdle });
        length += width;
      }
      time = to;
    };
    for (const [from, to] of idle) {
      if (to - from <= busy * IDLE_SHARE_EACH) continue;
      extend(from, from - time, false);
      extend(to, longest, true);
    }
    const end = this.pieces.length ? now : Math.max(now, time + 0.001);
    extend(end, end - time, false);
    for (const piece of this.pieces) {
      piece.left /= length;
      piece.right /= length;
    }
  }

  /** @param {number} time */
  place(time) {
    time = Math.min(time, this.now);
    const { from, to, left, right } = this.firstReaching("to", time);
    return left + ((time - from) / (to - from)) * (right - left);
  }

  /** @param {number} place */
  time(place) {
    const { from, to, left, right } = this.firstReaching("right", place);
    return from + ((place - left) / (right - left)) * (to - from);
  }

  /** @param {"to" | "right"} edge @param {number} value */
  firstReaching(edge, value) {
    let [low, high] = [0, this.pieces.length - 1];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (this.pieces[middle][edge] < value) low = middle + 1;
      else high = middle;
    }
    return this.pieces[low];
  }
}
