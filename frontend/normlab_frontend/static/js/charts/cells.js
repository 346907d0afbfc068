// Draws a heat map, with a column for each step and a row for each channel, and its colour bar.

import { html, svg } from "../elements.js";
import { canPlace, endsFor, Scale, show } from "./scale.js";

const SHADES = 256;
const THINNEST = 2;
const NO_CELL = -1;
const BAR = { gap: 8, width: 8, labels: 30 };

export class Cells {
  x = { title: "step", whole: true, tight: true };
  y = { title: "channel", whole: true, tight: true };
  aside = BAR.gap + BAR.width + BAR.labels;

  #shown;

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
    const { width, cells } = this.#shown;
    const [x, y] = [Math.floor(pointer.x - frame.left), Math.floor(pointer.y - frame.top)];
    const cell = x >= 0 && x < width ? (cells[y * width + x] ?? NO_CELL) : NO_CELL;
    if (cell === NO_CELL) return null;
    const { column, channel, value } = this.#cell(cell);
    return { heading: `step ${show(this.steps[column], this.x)}`, rows: [{ label: `channel ${channel}`, value: show(value) }] };
  }

  #cell(index) {
    const channels = this.columns[0].length;
    const [column, channel] = [Math.floor(index / channels), index % channels];
    return { column, channel, value: this.columns[column][channel] };
  }

  // The cell that each pixel shows. Of several, it is the one farthest from its step's mean, so that an outlier survives.
  #choose(frame) {
    const [width, height] = [frame.width, frame.height].map((size) => Math.max(Math.round(size), 1));
    const cells = new Int32Array(width * height).fill(NO_CELL);
    const distances = new Float64Array(width * height).fill(-1);
    const across = this.steps.map((_, index) => span(frame.x, this.edges[index], this.edges[index + 1], frame.left, width));
    const down = this.columns[0].map((_, channel) => span(frame.y, channel + 0.5, channel - 0.5, frame.top, height));
    this.columns.forEach((values, column) => {
      const finite = values.filter((value) => canPlace(value, {}));
      const mean = finite.reduce((sum, value) => sum + value, 0) / finite.length;
      values.forEach((value, channel) => {
        const distance = canPlace(value, {}) ? Math.abs(value - mean) : Infinity;
        for (let y = down[channel].start; y < down[channel].end; y++) {
          for (let pixel = y * width + across[column].start; pixel < y * width + across[column].end; pixel++) {
            if (distance <= distances[pixel]) continue;
            distances[pixel] = distance;
            cells[pixel] = column * values.length + channel;
          }
        }
      });
    });
    return { width, height, cells };
  }

  #paint(frame, shades) {
    const { width, height, cells } = (this.#shown = this.#choose(frame));
    const palette = new Uint32Array(shades.getContext("2d").getImageData(0, 0, 1, SHADES).data.buffer);
    const scale = new Scale({}, this.ends, [SHADES - 1, 0]);
    const image = new ImageData(width, height);
    const pixels = new Uint32Array(image.data.buffer);
    cells.forEach((cell, pixel) => {
      const value = cell === NO_CELL ? NaN : this.#cell(cell).value;
      if (canPlace(value, {})) pixels[pixel] = palette[Math.round(scale.place(value))];
    });
    const canvas = html("canvas", { class: "cells", width, height });
    canvas.getContext("2d").putImageData(image, 0, 0);
    return canvas;
  }
}

// The pixels between two values of an axis: enough to be seen, and none where a zoom has left them out.
function span(axis, from, to, origin, size) {
  const [first, last] = [from, to].map((value) => axis.place(value) - origin);
  if (last < 0 || first > size) return { start: 0, end: 0 };
  const start = Math.max(Math.min(Math.round(first), size - THINNEST), 0);
  return { start, end: Math.min(Math.max(Math.round(last), start + THINNEST), size) };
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
