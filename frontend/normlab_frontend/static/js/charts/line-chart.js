// <line-chart>: draws a `LineChart` of normlab.web.pages.charts.

import { Chart } from "./chart.js";
import { Lines } from "./lines.js";

export class LineChart extends Chart {
  plot({ lines, x_title, x_is_step, ticks, log_x, y_title, log_y, percent, y_include }) {
    const steps = x_is_step && !ticks && { whole: true, include: [0] };
    return new Lines({
      lines,
      x: { title: x_title, log: log_x, marks: ticks, ...steps },
      y: { title: y_title, log: log_y, percent, include: y_include },
      byStep: x_is_step,
    });
  }
}

customElements.define("line-chart", LineChart);
