// Places a graph in layers from top to bottom. Each edge gets a point in every layer that it crosses, and one for its
// label.

/** @typedef {{ width: number, height: number }} Size */
/**
 * `x` and `y` are its centre.
 * @typedef {Size & { x: number, y: number, rank: number, up: Box[], down: Box[] }} Box
 */
/** @typedef {{ source: number, target: number, label: Size }} Link */

const GAP_X = 18;
const GAP_Y = 20;
const SWEEPS = 4;
/** A longer edge goes straight on from its label, so that the points stay few. */
const MAX_POINTS = 15;

/** @param {Size} size @param {number} rank @returns {Box} */
const boxOf = ({ width, height }, rank) => ({ width, height, rank, x: 0, y: 0, up: [], down: [] });

/**
 * An order in which each node follows its sources, but for the edges that close a cycle.
 * @param {number} size
 * @param {Link[]} links
 */
function ordered(size, links) {
  const next = Array.from({ length: size }, () => /** @type {number[]} */ ([]));
  for (const { source, target } of links) next[source].push(target);
  const targets = new Set(links.map((link) => link.target));
  const starts = [...next.keys()].sort((a, b) => +(a > 0 && targets.has(a)) - +(b > 0 && targets.has(b)));
  const seen = new Set();
  /** @type {number[]} */
  const finished = [];
  for (const start of starts) {
    const path = seen.has(start) ? [] : [start];
    while (path.length) {
      const node = path[path.length - 1];
      seen.add(node);
      const child = next[node].pop();
      if (child === undefined) finished.push(...path.splice(-1));
      else if (!seen.has(child)) path.push(child);
    }
  }
  return finished.reverse();
}

/**
 * Moves each box to the middle of its neighbours, as nearly as those beside it allow.
 * @param {Box[]} layer
 * @param {"up" | "down"} side
 */
function align(layer, side) {
  const wanted = new Map(
    layer.map((box) => [
      box,
      box[side].length ? box[side].reduce((sum, { x }) => sum + x, 0) / box[side].length : box.x,
    ]),
  );
  const wish = (/** @type {Box} */ box) => wanted.get(box) ?? 0;
  layer.sort((a, b) => wish(a) - wish(b));
  // Boxes that would overlap form a group, whose left edge is the mean of what they each ask for.
  /** @type {{ boxes: Box[], width: number, left: number }[]} */
  const groups = [];
  for (const box of layer) {
    let group = { boxes: [box], width: box.width + GAP_X, left: wish(box) - box.width / 2 };
    for (let last = groups.at(-1); last && last.left + last.width > group.left; last = groups.at(-1)) {
      const [before, after] = [last.boxes.length, group.boxes.length];
      last.left = (last.left * before + (group.left - last.width) * after) / (before + after);
      last.width += group.width;
      last.boxes.push(...group.boxes);
      group = last;
      groups.pop();
    }
    groups.push(group);
  }
  for (let { boxes, left } of groups) {
    for (const box of boxes) {
      box.x = left + box.width / 2;
      left += box.width + GAP_X;
    }
  }
}

/**
 * The first node is at the top. A route goes down, and its second box is the label's.
 * @param {Size[]} nodes
 * @param {Link[]} links
 */
export function arrange(nodes, links) {
  const order = ordered(nodes.length, links);
  const place = new Map(order.map((node, index) => [node, index]));
  const at = (/** @type {number} */ node) => place.get(node) ?? 0;
  const boxes = nodes.map((size) => boxOf(size, 0));
  const routes = links.map(({ source, target, label }) => {
    const goesUp = at(source) > at(target);
    const [top, bottom] = goesUp ? [target, source] : [source, target];
    return { goesUp, top, label, boxes: [boxes[top], boxes[bottom]] };
  });
  for (const {
    boxes: [from, to],
  } of routes.toSorted((a, b) => at(a.top) - at(b.top))) {
    if (from !== to) to.rank = Math.max(to.rank, from.rank + 2);
  }
  const all = [...boxes];
  for (const route of routes) {
    const [from, to] = route.boxes;
    const points = Array.from({ length: Math.min(Math.max(to.rank - from.rank - 1, 1), MAX_POINTS) }, (_, index) =>
      boxOf(index ? { width: 0, height: 0 } : route.label, from.rank + 1 + index),
    );
    all.push(...points);
    route.boxes = [from, ...points, to];
    for (const [index, box] of route.boxes.slice(1, from === to ? 2 : undefined).entries()) {
      route.boxes[index].down.push(box);
      box.up.push(route.boxes[index]);
    }
  }
  /** @type {Box[][]} */
  const layers = [];
  for (const [index, box] of all.entries()) {
    box.x = index;
    layers[box.rank] ??= [];
    layers[box.rank].push(box);
  }
  const filled = layers.filter(Boolean);
  for (const layer of filled) align(layer, "up");
  for (let sweep = 0; sweep < SWEEPS; sweep++) {
    for (const layer of filled.toReversed()) align(layer, "down");
    for (const layer of filled) align(layer, "up");
  }
  let height = 0;
  for (const layer of filled) {
    const tallest = Math.max(...layer.map((box) => box.height));
    for (const box of layer) Object.assign(box, { y: height + tallest / 2, height: box.width ? box.height : tallest });
    height += tallest + GAP_Y;
  }
  const left = all.reduce((least, box) => Math.min(least, box.x - box.width / 2), Infinity);
  for (const box of all) box.x -= left;
  const width = all.reduce((most, box) => Math.max(most, box.x + box.width / 2), 0);
  return { boxes, routes, width, height: height - GAP_Y };
}
