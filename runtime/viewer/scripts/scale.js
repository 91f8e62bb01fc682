// Maps times to places from 0 to 1. Idle stretches are shortened, so that hours of waiting leave room for the work.

const IDLE_SHARE_EACH = 0.1;
const IDLE_SHARE_ALL = 0.5;

class Scale {
  /** In order of time. Each goes `from` a time `to` another, and from the place `left` to `right`. */
  pieces = [];

  constructor(layout, now, shorten) {
    this.now = now;
    const idle = [];
    for (const [from, to] of shorten ? [...layout.idle, ...(layout.isIdle ? [[layout.time, now]] : [])] : []) {
      if (idle.at(-1)?.[1] === from) idle.at(-1)[1] = to;
      else if (to > from) idle.push([from, to]);
    }
    const busy = Math.max(now - layout.start - idle.reduce((sum, [from, to]) => sum + to - from, 0), 0.001);
    const longest = busy * Math.min(IDLE_SHARE_EACH, IDLE_SHARE_ALL / idle.length);
    let time = layout.start;
    let length = 0;
    const extend = (to, width, isIdle) => {
      if (to > time) this.pieces.push({ from: time, to, left: length, right: (length += width), isIdle });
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

  place(time) {
    time = Math.min(time, this.now);
    const { from, to, left, right } = this.firstReaching("to", time);
    return left + ((time - from) / (to - from)) * (right - left);
  }

  time(place) {
    const { from, to, left, right } = this.firstReaching("right", place);
    return from + ((place - left) / (right - left)) * (to - from);
  }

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
