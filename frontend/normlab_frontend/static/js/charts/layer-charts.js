// The charts of one layer's statistics. Each draws a `LayerChart` of normlab.web.pages.layers.

import { getJson } from "../api.js";
import { Cells } from "./cells.js";
import { Chart } from "./chart.js";
import { LineChart } from "./line-chart.js";
import { Lines } from "./lines.js";
import { endsFor } from "./scale.js";

let newest = { key: null, statistics: null };

// One request serves all charts of the layer, until another snapshot is recorded.
function statisticsOf({ source, revision }) {
  const key = `${source} ${revision}`;
  if (newest.key !== key) {
    newest = { key, statistics: getJson(source) };
    newest.statistics.catch(() => (newest.key = null));
  }
  return newest.statistics;
}

class HeatMap extends Chart {
  async plot(figure) {
    const { steps, series } = await statisticsOf(figure);
    return new Cells({ steps, columns: series[figure.series[0]], signed: figure.signed });
  }
}

// A dot for each channel. Statistics that describe the network lie on the diagonal.
// Both are those of the diagnosis, which a tracked run may make at any step.
class TruthChart extends Chart {
  async plot(figure) {
    const statistics = await statisticsOf(figure);
    const [runningName, trueName] = figure.series;
    const [x, y] = [statistics[trueName], statistics[runningName.replace("running", "diagnosed")]];
    const ends = endsFor([x, y], { tight: true });
    const diagonal = { x: ends, y: ends, faint: true, style: { colour: "faint", dash: "dot" } };
    const dots = { name: "channel", numbered: true, x, y, dots: true, style: { ...figure.styles[0], marker: "circle" } };
    return new Lines({ lines: [diagonal, dots], x: { title: "true" }, y: { title: "running" } });
  }
}

// Series that sum the layer up in one number a step.
class LayerCurves extends LineChart {
  async plot(figure) {
    const { steps, series } = await statisticsOf(figure);
    const lines = figure.series.map((name, index) => ({
      name,
      style: figure.styles[index],
      x: steps,
      y: series[name].flat(),
    }));
    return super.plot({ x_title: "step", x_is_step: true, y_include: [0], lines });
  }
}

customElements.define("heat-map", HeatMap);
customElements.define("truth-chart", TruthChart);
customElements.define("layer-curves", LayerCurves);
