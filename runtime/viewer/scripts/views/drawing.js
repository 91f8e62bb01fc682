// A topology as an SVG drawing. Its nodes and edges are those of `tellask graph`.

/** @import { Box } from "./layers.js" */
/** @import { DrawnNode, Topology } from "../common/types.js" */
import { el, inert, svg } from "../common/dom.js";
import { count, shortened } from "../common/format.js";
import { arrange } from "./layers.js";

const MARGIN = 16;
const LINE = 17;
const MAX_CHARACTERS = 32;
/** A wide drawing shrinks to this before it scrolls. */
const MIN_SCALE = 0.75;

const pen = /** @type {CanvasRenderingContext2D} */ (el("canvas").getContext("2d"));

/** @param {string} text @param {string} font */
function widthOf(text, font) {
  pen.font = `${font} system-ui, sans-serif`;
  return pen.measureText(inert(text)).width;
}

/** @param {DrawnNode} node */
const linesOf = ({ name, kind, note }) =>
  [name, kind, note].filter(Boolean).map((line) => shortened(line, MAX_CHARACTERS));

/** @param {DrawnNode} node */
function sizeOf(node) {
  const widths = linesOf(node).map((line, index) => widthOf(line, index ? "12px" : "600 13px"));
  return { width: Math.max(...widths, 56) + 28, height: widths.length * LINE + 14 };
}

/** @param {DrawnNode} node @param {Box} box @param {boolean} isRoot */
function drawNode(node, { x, y, width, height }, isRoot) {
  const lines = linesOf(node);
  const rx = node.role === "flow" ? 18 : 6;
  return svg(
    "g",
    { class: `node is-${node.role} ${isRoot ? "root" : ""}`, transform: `translate(${x} ${y})` },
    svg("title", {}, [node.name, node.kind, node.note].filter(Boolean).join("\n")),
    svg("rect", { x: -width / 2, y: -height / 2, width, height, rx }),
    ...lines.map((line, index) =>
      svg("text", { y: (index - (lines.length - 1) / 2) * LINE, class: index ? "" : "caption" }, line),
    ),
  );
}

/** @param {Box[]} boxes @param {boolean} goesUp */
function pathThrough(boxes, goesUp) {
  const [from, label, to] = [boxes[0], boxes[1], boxes[boxes.length - 1]];
  /**
   * Edges leave and arrive a little to the side on which they run.
   * @param {Box} node
   * @param {Box} near
   */
  const side = (node, near) => node.x + Math.max(-node.width / 4, Math.min((near.x - node.x) / 5, node.width / 4));
  const start = [side(from, label), from.y + from.height / 2];
  if (from === to)
    return `M${start[0] - 10} ${start[1]}C${label.x - 30} ${label.y} ${label.x + 30} ${label.y} ${start[0] + 10} ${start[1]}`;
  const between = boxes.slice(1, -1).flatMap(({ x, y, height }) => [
    [x, y - height / 2],
    [x, y + height / 2],
  ]);
  const points = [start, ...between, [side(to, boxes[boxes.length - 2]), to.y - to.height / 2]];
  if (goesUp) points.reverse();
  const curves = points.slice(1).map(([x, y], index) => {
    const [x0, y0] = points[index];
    return `C${x0} ${(y0 + y) / 2} ${x} ${(y0 + y) / 2} ${x} ${y}`;
  });
  return `M${points[0].join(" ")}${curves.join("")}`;
}

/** @param {Topology} topology */
export function drawing({ name, root, nodes, edges }) {
  nodes = nodes.toSorted((a, b) => +(b.id === root) - +(a.id === root));
  const numbers = new Map(nodes.map((node, index) => [node.id, index]));
  const links = edges.map(({ source, target, label }) => ({
    source: numbers.get(source) ?? 0,
    target: numbers.get(target) ?? 0,
    label: { width: widthOf(shortened(label, MAX_CHARACTERS), "11px") + 8, height: LINE },
  }));
  const { boxes, routes, width, height } = arrange(nodes.map(sizeOf), links);
  const head = svg("path", { d: "M0 0L8 4L0 8z" });
  const marker = svg(
    "marker",
    { id: "head", markerWidth: 8, markerHeight: 8, refX: 7, refY: 4, orient: "auto", markerUnits: "userSpaceOnUse" },
    head,
  );
  const arrows = routes.map(({ boxes, goesUp }, index) =>
    svg("path", {
      class: edges[index].dynamic ? "edge dynamic" : "edge",
      d: pathThrough(boxes, goesUp),
      "marker-end": "url(#head)",
    }),
  );
  const labels = routes.map(({ boxes: [, { x, y }] }, index) => {
    const { label } = edges[index];
    return (
      label && svg("text", { class: "condition", x, y }, shortened(label, MAX_CHARACTERS), svg("title", {}, label))
    );
  });
  const whole = width + 2 * MARGIN;
  const picture = svg(
    "svg",
    {
      viewBox: `${-MARGIN} ${-MARGIN} ${whole} ${height + 2 * MARGIN}`,
      role: "group",
      "aria-label": `${name}: ${count(nodes.length, "node")}`,
    },
    marker,
    ...arrows,
    ...labels,
    ...nodes.map((node, index) => drawNode(node, boxes[index], node.id === root)),
  );
  Object.assign(picture.style, { maxWidth: `${whole}px`, minWidth: `${whole * MIN_SCALE}px` });
  return picture;
}
