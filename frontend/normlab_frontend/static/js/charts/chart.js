// What all charts share. A chart is an element whose `figure` attribute says, as JSON, what to draw.
// A subclass turns that into Plotly's traces and layout in `plot(figure)`.

import { showFailure } from "../actions.js";
import { baseLayout, loadPlotly } from "./plotly.js";

const CONFIG = { displayModeBar: false, showTips: false, doubleClick: "autosize" };

export class Chart extends HTMLElement {
  static observedAttributes = ["figure"];

  #canvas = document.createElement("div");
  #reset = Object.assign(document.createElement("button"), { textContent: "Reset zoom", hidden: true });
  #resizes = new ResizeObserver(() => this.redraw());
  #listening;
  #stale = false;
  #drawing = false;
  #dragging = false;

  connectedCallback() {
    this.#listening = new AbortController();
    this.#canvas.role = "img";
    this.replaceChildren(this.#canvas, this.#reset);
    this.#resizes.observe(this);
    this.listen(document, "themechange", () => this.redraw());
    this.listen(this.#reset, "click", () => {
      window.Plotly.relayout(this.#canvas, { "xaxis.autorange": true, "yaxis.autorange": true });
    });
    // Drawing would end a drag halfway.
    this.listen(this.#canvas, "pointerdown", ({ button }) => (this.#dragging = button === 0));
    for (const end of ["pointerup", "pointercancel"]) this.listen(document, end, () => this.#endDrag());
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
    this.#stale = true;
    if (this.#drawing) return;
    this.#drawing = true;
    try {
      while (this.#stale && this.isConnected && !this.#dragging) await this.#draw();
    } catch (error) {
      showFailure(error);
    }
    this.#drawing = false;
  }

  async #draw() {
    const Plotly = await loadPlotly();
    // One chart in a task, so that the page stays responsive while several draw.
    await new Promise((resolve) => setTimeout(resolve));
    this.#stale = false;
    const figure = JSON.parse(this.getAttribute("figure"));
    const { traces, layout } = await this.plot(figure);
    const isFirst = !this.#canvas.data;
    // Plotly keeps the reader's zoom for as long as `uirevision` stays the same.
    const frame = { width: this.clientWidth, height: this.clientHeight, uirevision: figure.title };
    this.#canvas.ariaLabel = figure.title;
    await Plotly.react(this.#canvas, traces, { ...baseLayout(), ...frame, ...layout }, CONFIG);
    if (isFirst) this.#canvas.on("plotly_relayout", () => this.#noteZoom());
    this.#noteZoom();
  }

  #noteZoom() {
    const { xaxis, yaxis } = this.#canvas.layout;
    this.#reset.hidden = xaxis.autorange !== false && yaxis.autorange !== false;
    if (!this.#reset.hidden) this.zoomed();
  }

  #endDrag() {
    this.#dragging = false;
    if (this.#stale) this.redraw();
  }
}
