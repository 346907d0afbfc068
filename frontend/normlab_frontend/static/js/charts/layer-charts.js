// The charts of one layer's statistics. Each draws a `LayerChart` of normlab.web.pages.layers.

import { getJson } from "../api.js";
import { Chart } from "./chart.js";
import { finiteOrGap, LineChart } from "./line-chart.js";
import { axis, colour } from "./plotly.js";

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

function scale(...tokens) {
  return tokens.map((token, index) => [index / (tokens.length - 1), colour(token)]);
}

class HeatMap extends Chart {
  async plot(figure) {
    const { steps, series } = await statisticsOf(figure);
    const trace = {
      type: "heatmap",
      x: steps,
      z: series[figure.series[0]].map((row) => row.map(finiteOrGap)),
      transpose: true,
      ...(figure.signed
        ? { colorscale: scale("heat-negative", "heat-zero", "heat-positive"), zmid: 0 }
        : { colorscale: scale("heat-zero", "heat-middle", "heat-high") }),
      colorbar: { thickness: 8, outlinewidth: 0, xpad: 4, ypad: 0, nticks: 6, exponentformat: "power" },
      hovertemplate: "channel %{y}, step %{x:,d}<br><b>%{z:.4~g}</b><extra></extra>",
    };
    const bare = { showgrid: false };
    const wholeChannels = trace.z[0].length < 8 && { dtick: 1 };
    const xaxis = axis("step", { ...bare, nticks: 4 });
    const yaxis = axis("channel", { ...bare, ...wholeChannels });
    return { traces: [trace], layout: { xaxis, yaxis, uirevision: figure.source } };
  }
}

// A dot for each channel. Statistics that describe the network lie on the diagonal.
class TruthChart extends Chart {
  async plot(figure) {
    const statistics = await statisticsOf(figure);
    const [runningName, trueName] = figure.series;
    const x = statistics[trueName].map(finiteOrGap);
    const y = statistics.series[runningName].at(-1).map(finiteOrGap);
    const sorted = [...x, ...y].filter((value) => value !== null).sort((first, second) => first - second);
    const ends = [sorted[0], sorted.at(-1)];
    const diagonal = {
      x: ends,
      y: ends,
      mode: "lines",
      line: { color: colour("faint"), width: 1, dash: "dot" },
      hoverinfo: "skip",
    };
    const dots = {
      x,
      y,
      mode: "markers",
      marker: { color: colour(figure.styles[0].colour, 0.7), size: x.length > 128 ? 4 : 7 },
      hovertemplate: "channel %{pointNumber}<br>running %{y:.4~g}<br>true %{x:.4~g}<extra></extra>",
    };
    const layout = { xaxis: axis("true"), yaxis: axis("running"), uirevision: figure.source };
    return { traces: [diagonal, dots], layout };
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
    const { traces, layout } = super.plot({ x_title: "step", x_is_step: true, y_include: [0], lines });
    return { traces, layout: { ...layout, uirevision: figure.source } };
  }
}

customElements.define("heat-map", HeatMap);
customElements.define("truth-chart", TruthChart);
customElements.define("layer-curves", LayerCurves);
