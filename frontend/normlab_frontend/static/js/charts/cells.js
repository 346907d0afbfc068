// Draws a heat map, with a column for each step and a row for each channel, and its colour bar.

import { html, svg } from "../elements.js";
import { canPlace, endsFor, Scale, show } from "./scale.js";

const SHADES = 256;
const BAR = { gap: 8, width: 8, labels: 30 };

export class Cells {
  x = { title: "step", whole: true, tight: true };
  y = { title: "channel", whole: true, tight: true };
  aside = BAR.gap + BAR.width + BAR.labels;

  constructor({ steps, columns, signed }) {
    Object.assign(this, { steps, columns, signed });
    const [low, high] = endsFor(columns, { tight: true });
    this.ends = signed ? [-Math.max(-low, high), Math.max(-low, high)] : [low, high];
    // A column reaches halfway to its neighbours.
    const middles = steps.slice(1).map((step, index) => (steps[index] + step) / 2);
    this.edges = [steps[0] - 0.5, ...middles, steps.at(-1) + 0.5];
  }

  get values() {
    return { x: [this.edges], y: [[-0.5, this.columns[0].length - 0.5]] };
  }

  get omissions() {
    return this.columns.some((column) => column.some((value) => !canPlace(value, {}))) ? "Grey: infinite or NaN" : "";
  }

  draw(frame) {
    const tokens = this.signed ? ["heat-negative", "heat-zero", "heat-positive"] : ["heat-zero", "heat-middle", "heat-high"];
    const shades = gradient(tokens);
    const bar = { x: frame.right + BAR.gap, y: frame.top, width: BAR.width, height: frame.height };
    const scale = new Scale({}, this.ends, [frame.bottom, frame.top]);
    const labels = scale.ticks(45).map(([value, label]) =>
      svg("text", { x: bar.x + BAR.width + 4, y: scale.place(value), "text-anchor": "start" }, label),
    );
    const area = { x: frame.left, y: frame.top, width: frame.width, height: frame.height };
    return [svg("foreignObject", area, this.#paint(frame, shades)), svg("foreignObject", bar, shades), ...labels];
  }

  read(pointer, frame) {
    const step = frame.x.valueAt(pointer.x);
    const column = this.edges.findLastIndex((edge) => edge <= step);
    const channel = Math.round(frame.y.valueAt(pointer.y));
    const value = this.columns[column]?.[channel];
    if (value === undefined) return null;
    return { heading: `step ${show(this.steps[column], this.x)}`, rows: [{ label: `channel ${channel}`, value: show(value) }] };
  }

  // One pixel for each value, and then each column stretched to its place.
  #paint(frame, shades) {
    const [width, height] = [this.columns.length, this.columns[0].length];
    const palette = new Uint32Array(shades.getContext("2d").getImageData(0, 0, 1, SHADES).data.buffer);
    const scale = new Scale({}, this.ends, [SHADES - 1, 0]);
    const image = new ImageData(width, height);
    const pixels = new Uint32Array(image.data.buffer);
    this.columns.forEach((column, x) =>
      column.forEach((value, channel) => {
        if (canPlace(value, {})) pixels[(height - 1 - channel) * width + x] = palette[Math.round(scale.place(value))];
      }),
    );
    const source = html("canvas", { width, height });
    source.getContext("2d").putImageData(image, 0, 0);

    const canvas = html("canvas", { class: "cells", width: frame.width, height: frame.height });
    const context = canvas.getContext("2d");
    const [top, bottom] = [height - 0.5, -0.5].map((channel) => frame.y.place(channel) - frame.top);
    const edges = this.edges.map((edge) => Math.round(frame.x.place(edge) - frame.left));
    context.imageSmoothingEnabled = false;
    for (let x = 0; x < width; x++) context.drawImage(source, x, 0, 1, height, edges[x], top, edges[x + 1] - edges[x], bottom - top);
    return canvas;
  }
}

// A column of pixels, with the last colour on top.
function gradient(tokens) {
  const canvas = html("canvas", { width: 1, height: SHADES });
  const context = canvas.getContext("2d");
  context.fillStyle = context.createLinearGradient(0, SHADES, 0, 0);
  tokens.forEach((token, index) => context.fillStyle.addColorStop(index / (tokens.length - 1), colour(token)));
  context.fillRect(0, 0, 1, SHADES);
  return canvas;
}

// A colour of tokens.css, as the present theme resolves it.
function colour(token) {
  const probe = document.querySelector("#colour-probe");
  probe.style.color = `var(--${token})`;
  return getComputedStyle(probe).color;
}
