// The charts of a run's layers. Each draws a `LayerChart` of normlab.web.pages.layers, or an `ActivationChart`.

import { getJson } from "../api.js";
import { Cells } from "./cells.js";
import { Chart } from "./chart.js";
import { LineChart } from "./line-chart.js";
import { Lines } from "./lines.js";
import { endsFor } from "./scale.js";

// One request serves all charts with that source, until another snapshot is recorded.
function sharedRequest() {
  let newest = { key: null, answer: null };
  return ({ source, revision }) => {
    const key = `${source} ${revision}`;
    if (newest.key !== key) {
      newest = { key, answer: getJson(source) };
      newest.answer.catch(() => (newest.key = null));
    }
    return newest.answer;
  };
}

const [statisticsOf, activationsOf] = [sharedRequest(), sharedRequest()];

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

// A line for each layer. The faint ones come first, so that the coloured ones lie on top.
class ActivationCurves extends Chart {
  async plot(figure) {
    const { steps, series } = await activationsOf(figure);
    const lines = Object.entries(series[figure.series] ?? {}).map(([name, values]) => {
      const style = figure.styles[figure.coloured.indexOf(name)];
      const measured = [...steps.keys()].filter((index) => values[index] !== null);
      return {
        name: name || "model",
        style: style ?? { colour: "series-neutral", dash: "solid" },
        faint: !style,
        x: measured.map((index) => steps[index]),
        y: measured.map((index) => values[index]),
      };
    });
    lines.sort((first, second) => second.faint - first.faint);
    return new Lines({ lines, x: { title: "step", whole: true, include: [0] }, y: { log: true } });
  }
}

customElements.define("activation-curves", ActivationCurves);
customElements.define("heat-map", HeatMap);
customElements.define("truth-chart", TruthChart);
customElements.define("layer-curves", LayerCurves);
