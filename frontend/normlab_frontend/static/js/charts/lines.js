// Draws lines, with their bands and markers, and finds the points near the pointer.

import { svg } from "../elements.js";
import { canPlace, show } from "./scale.js";

const FEW_POINTS = 12;
const MOST_READINGS = 12;
const STRIPE = 10;
// Of the markers in parts/icons.html.
const MARKER_CENTRE = [11, 6];

// Each of `lines` is a `Line` of normlab.web.pages.charts.
export class Lines {
  aside = 0;

  constructor({ lines, x, y, byStep }) {
    Object.assign(this, { lines, x, y, byStep });
  }

  get values() {
    const heights = this.lines.flatMap(({ y, low = [], high = [] }) => [y, low, high]);
    return { x: this.lines.map(({ x }) => x), y: heights };
  }

  get omissions() {
    const named = this.lines.filter(({ name }) => name);
    const all = named.reduce((sum, { x }) => sum + x.length, 0);
    const missing = all - named.reduce((sum, line) => sum + this.#drawable(line).length, 0);
    const kinds = this.y.log ? "infinite, NaN or not above 0" : "infinite or NaN";
    return missing ? `Not drawn: ${missing.toLocaleString("en")} of ${all.toLocaleString("en")} values, ${kinds}` : "";
  }

  draw(frame) {
    const drawn = this.lines.map((line) => this.#drawLine(line, frame));
    const paths = drawn.flatMap((group) => group.querySelector(".line") ?? []);
    for (const equals of Map.groupBy(paths, (path) => path.getAttribute("d")).values()) alternate(equals);
    return [frame.clipped(drawn)];
  }

  // What to tell of the pointer's place: a heading, a row for each line, and where to point.
  read(pointer, frame) {
    const points = this.lines.filter(({ name }) => name).flatMap((line) => this.#nearest(line, pointer, frame) ?? []);
    points.sort((first, second) => first.distance - second.distance);
    if (!points.length) return null;
    const [{ line, index, at }] = points;
    const place = `${this.x.title} ${show(line.x[index], this.x)}`;
    const rows = (this.byStep ? points.slice(0, MOST_READINGS) : [points[0]]).map((point) => {
      const elsewhere = point.at.x === at.x ? "" : ` at ${show(point.line.x[point.index], this.x)}`;
      const name = point.line.numbered ? `${point.line.name} ${point.index}` : point.line.name;
      return { ...point, label: name + elsewhere, value: show(point.line.y[point.index], this.y) };
    });
    return { heading: place, rows: rows.sort((first, second) => first.at.y - second.at.y) };
  }

  #drawable(line) {
    return [...line.x.keys()].filter((index) => canPlace(line.x[index], this.x) && canPlace(line.y[index], this.y));
  }

  #nearest(line, pointer, frame) {
    let nearest = null;
    for (const index of this.#drawable(line)) {
      const at = { x: frame.x.place(line.x[index]), y: frame.y.place(line.y[index]) };
      const distance = Math.hypot(at.x - pointer.x, this.byStep ? 0 : at.y - pointer.y);
      if (distance < (nearest?.distance ?? Infinity)) nearest = { line, index, at, distance, colour: line.style.colour };
    }
    return nearest;
  }

  #drawLine(line, frame) {
    const { style, x, y, low = [], high, hollow = [], faint, dots } = line;
    const drawable = this.#drawable(line);
    const point = (index, heights = y) => [frame.x.place(x[index]), frame.y.place(heights[index])].map((at) => at.toFixed(1));
    const parts = [];
    if (low.length) {
      const banded = drawable.filter((index) => canPlace(low[index], this.y) && canPlace(high[index], this.y));
      const edge = [...banded.map((index) => point(index, low)), ...banded.reverse().map((index) => point(index, high))];
      parts.push(svg("polygon", { class: "band", points: edge.join(" ") }));
    }
    if (!dots) {
      const moves = drawable.map((index, order) => (drawable[order - 1] === index - 1 ? "L" : "M") + point(index));
      parts.push(svg("path", { class: `line ${style.dash}`, d: moves.join("") }));
    }
    if (dots || hollow.length || (line.name && (this.byStep || this.x.marks) && x.length <= FEW_POINTS)) {
      for (const index of drawable) {
        const [left, top] = point(index).map((at, axis) => at - MARKER_CENTRE[axis]);
        parts.push(svg("use", { href: `#marker-${style.marker}`, x: left, y: top, class: hollow[index] ? "hollow" : "" }));
      }
    }
    return svg("g", { class: dots ? "dots" : faint ? "faint" : "", style: `color: var(--${style.colour})` }, ...parts);
  }
}

// Lines that lie on one another take turns along their length, so that each shows in its own colour.
function alternate(paths) {
  if (paths.length < 2) return;
  paths.forEach(({ style }, index) => {
    style.strokeDasharray = `${STRIPE} ${STRIPE * (paths.length - 1)}`;
    style.strokeDashoffset = -STRIPE * index;
  });
}
