// The axes of a chart, with their grid and labels, and the area that they leave for the data.

import { svg } from "../elements.js";
import { Scale } from "./scale.js";

const CHARACTER_WIDTH = 6.6;
const LINE_HEIGHT = 16;
const GAP = 8;
const TICK_SPACING = { x: 90, y: 40 };

export class Frame {
  // `ends` has those of `x` and of `y`. `aside` is the width to keep free on the right.
  constructor(drawing, ends, width, height, aside = 0) {
    const top = GAP;
    const bottom = height - 2 * LINE_HEIGHT - GAP;
    this.y = new Scale(drawing.y, ends.y, [bottom, top]);
    const widest = Math.max(0, ...this.y.ticks(TICK_SPACING.y).map(([, label]) => label.length));
    const left = widest * CHARACTER_WIDTH + 1.5 * GAP + (drawing.y.title ? LINE_HEIGHT : 0);
    const right = width - 2 * GAP - aside;
    this.x = new Scale(drawing.x, ends.x, [left, right]);
    Object.assign(this, { left, right, top, bottom, width: right - left, height: bottom - top });
  }

  holds({ x, y }) {
    return x >= this.left && x <= this.right && y >= this.top && y <= this.bottom;
  }

  // Whatever lies outside the area is cut off.
  clipped(children) {
    const { left: x, top: y, width, height } = this;
    return svg("svg", { x, y, width, height, viewBox: `${x} ${y} ${width} ${height}` }, ...children);
  }

  axes() {
    const { left, right, top, bottom } = this;
    const parts = [svg("path", { class: "baseline", d: `M${left} ${bottom}H${right}` })];
    for (const [value, label] of this.y.ticks(TICK_SPACING.y)) {
      const y = this.y.place(value);
      parts.push(svg("path", { class: "grid", d: `M${left} ${y}H${right}` }));
      parts.push(svg("text", { x: left - GAP, y, "text-anchor": "end" }, label));
    }
    let taken = -Infinity;
    for (const [value, label] of this.x.ticks(TICK_SPACING.x).toSorted(([first], [second]) => first - second)) {
      const half = (label.length * CHARACTER_WIDTH) / 2;
      const x = Math.max(Math.min(this.x.place(value), right + 2 * GAP - half), half);
      if (x - half < taken) continue; // The pointer still names it.
      taken = x + half + GAP;
      parts.push(svg("text", { x, y: bottom + 0.8 * LINE_HEIGHT }, label));
    }
    parts.push(svg("text", { x: (left + right) / 2, y: bottom + 1.9 * LINE_HEIGHT }, this.x.axis.title));
    const turned = `translate(${GAP} ${(top + bottom) / 2}) rotate(-90)`;
    return svg("g", {}, ...parts, svg("text", { transform: turned }, this.y.axis.title ?? ""));
  }
}
