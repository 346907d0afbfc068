// What all charts share: redrawing, the zoom and the pointer's readings. A chart is an element whose `figure`
// attribute says, as JSON, what to draw. A subclass turns that into `Lines` or `Cells` in `plot(figure)`.

import { html, svg } from "../elements.js";
import { showFailure } from "../failures.js";
import { Frame } from "./frame.js";
import { endsFor } from "./scale.js";

const SHORTEST_DRAG = 12;
const TOOLTIP_GAP = 14;

export class Chart extends HTMLElement {
  static observedAttributes = ["figure"];

  drawing = null;
  frame = null;

  #canvas = svg("svg", { role: "img" });
  #overlay = svg("g", { class: "overlay" });
  #tooltip = html("div", { class: "tooltip", hidden: "" });
  #omissions = html("p", { class: "omissions" });
  #reset = html("button", { hidden: "" }, "Reset zoom");
  #resizes = new ResizeObserver(() => this.#render());
  #listening;
  #round = 0;
  #subject;
  #zoom = {};
  #pointer = null;
  #dragStart = null;

  connectedCallback() {
    this.#listening = new AbortController();
    this.replaceChildren(this.#canvas, this.#omissions, this.#reset, this.#tooltip);
    this.#resizes.observe(this);
    this.listen(document, "themechange", () => this.#render());
    this.listen(this.#reset, "click", () => this.#zoomTo({}));
    this.listen(this.#canvas, "dblclick", () => this.#zoomTo({}));
    this.listen(this.#canvas, "pointerdown", (event) => this.#press(event));
    this.listen(this.#canvas, "pointermove", (event) => this.#point(event));
    this.listen(this.#canvas, "pointerup", () => this.#release());
    this.listen(this.#canvas, "pointerleave", () => this.#point(null));
  }

  disconnectedCallback() {
    this.#listening.abort();
    this.#resizes.disconnect();
  }

  attributeChangedCallback() {
    this.redraw();
  }

  listen(target, event, handler) {
    target.addEventListener(event, handler, { signal: this.#listening.signal });
  }

  zoomed() {}

  async redraw() {
    const round = ++this.#round;
    const figure = JSON.parse(this.getAttribute("figure"));
    try {
      const drawing = await this.plot(figure);
      if (round !== this.#round) return;
      const subject = figure.source ?? figure.title;
      if (subject !== this.#subject) this.#zoom = {};
      [this.drawing, this.#subject, this.#canvas.ariaLabel] = [drawing, subject, figure.title];
      this.#render();
    } catch (error) {
      showFailure(error);
    }
  }

  #render() {
    const { drawing } = this;
    if (!drawing || !this.clientWidth) return;
    const { x, y } = drawing.values;
    const ends = { x: endsFor(x, drawing.x), y: endsFor(y, drawing.y), ...this.#zoom };
    this.frame = new Frame(drawing, ends, this.clientWidth, this.clientHeight, drawing.aside);
    this.#canvas.replaceChildren(this.frame.axes(), ...drawing.draw(this.frame), this.#overlay);
    this.#omissions.textContent = drawing.omissions;
    this.#reset.hidden = !this.#zoom.x && !this.#zoom.y;
    this.#showPointer();
  }

  #point(event) {
    const { left, top } = this.getBoundingClientRect();
    this.#pointer = event && { x: event.clientX - left, y: event.clientY - top };
    this.#showPointer();
  }

  #press(event) {
    this.#point(event);
    // On a touch screen a drag has to scroll the page.
    if (event.button !== 0 || event.pointerType === "touch" || !this.frame?.holds(this.#pointer)) return;
    this.#dragStart = this.#pointer;
    this.#canvas.setPointerCapture(event.pointerId);
  }

  #release() {
    const dragged = Object.entries(this.#dragged());
    this.#dragStart = null;
    const ends = dragged.map(([name, pixels]) => [name, pixels.map((pixel) => this.frame[name].valueAt(pixel))]);
    this.#zoomTo({ ...this.#zoom, ...Object.fromEntries(ends) });
    if (dragged.length) this.zoomed();
  }

  // The pixels of the low and the high end on each axis along which the drag has gone far enough.
  #dragged() {
    if (!this.#dragStart || !this.#pointer) return {};
    const spans = {};
    for (const name of ["x", "y"]) {
      const ends = [this.#dragStart[name], this.#pointer[name]].sort((first, second) => first - second);
      if (ends[1] - ends[0] >= SHORTEST_DRAG) spans[name] = name === "y" ? ends.reverse() : ends;
    }
    return spans;
  }

  #zoomTo(zoom) {
    this.#zoom = zoom;
    this.#render();
  }

  #showPointer() {
    const [frame, pointer, dragged] = [this.frame, this.#pointer, this.#dragged()];
    const isDragging = dragged.x || dragged.y;
    const reading = !isDragging && pointer && frame?.holds(pointer) && this.drawing.read(pointer, frame);
    this.#overlay.replaceChildren();
    this.#tooltip.hidden = !reading;
    if (isDragging) {
      const { x: [left, right] = frame.x.pixels, y: [bottom, top] = frame.y.pixels } = dragged;
      this.#overlay.append(svg("rect", { x: left, y: top, width: right - left, height: bottom - top }));
    }
    if (reading) this.#showReading(reading, pointer);
  }

  #showReading({ heading, rows }, pointer) {
    const tinted = (colour) => ({ style: `color: var(--${colour})` });
    const pointed = rows.filter(({ at }) => at && this.frame.holds(at));
    this.#overlay.append(...pointed.map(({ at, colour }) => svg("circle", { cx: at.x, cy: at.y, r: 4, ...tinted(colour) })));
    const lines = rows.map(({ label, value, colour }) =>
      html("p", {}, colour ? html("i", tinted(colour)) : "", html("span", {}, label), html("b", {}, value)),
    );
    this.#tooltip.replaceChildren(html("p", { class: "muted" }, heading), ...lines);
    const { offsetWidth: width, offsetHeight: height, style } = this.#tooltip;
    const fitsRight = pointer.x + TOOLTIP_GAP + width <= this.clientWidth;
    style.left = `${fitsRight ? pointer.x + TOOLTIP_GAP : Math.max(pointer.x - TOOLTIP_GAP - width, 0)}px`;
    style.top = `${Math.max(Math.min(pointer.y - height / 2, this.clientHeight - height), 0)}px`;
  }
}
