// <run-curve metrics="address">: a line chart whose lines are the run's live series of the same names.

import { showFailure } from "../failures.js";
import { LineChart } from "./line-chart.js";
import { loadDetail, pointsOf } from "./run-metrics.js";

class RunCurve extends LineChart {
  connectedCallback() {
    super.connectedCallback();
    this.listen(document, "points", () => this.redraw());
  }

  plot(figure) {
    const lines = figure.lines.map((line) => {
      const { steps, values } = pointsOf(line.name);
      return { ...line, x: steps, y: values };
    });
    return super.plot({ ...figure, lines });
  }

  zoomed() {
    loadDetail(this.getAttribute("metrics")).catch(showFailure);
  }
}

customElements.define("run-curve", RunCurve);
