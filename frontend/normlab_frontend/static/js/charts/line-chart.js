// <line-chart>: draws a `LineChart` of normlab.web.pages.charts.

import { Chart } from "./chart.js";
import { asText, axis, colour } from "./plotly.js";

const BAND_OPACITY = 0.14;
const DOT_OPACITY = 0.5;
const FEW_POINTS = 12;

export class LineChart extends Chart {
  plot(figure) {
    const bands = figure.lines.flatMap(band);
    const lines = figure.lines.map((line) => trace(line, figure));
    const hovermode = figure.x_is_step ? "x unified" : "closest";
    const layout = { xaxis: xAxis(figure), yaxis: yAxis(figure), hovermode, hoverdistance: -1 };
    return { traces: [...bands, ...lines], layout };
  }
}

function trace({ name, style, x, y, hollow = [], faint, dots }, { ticks, x_is_step }) {
  const color = colour(style.colour, dots ? DOT_OPACITY : faint ? 0.75 : 1);
  const hasMarkers = hollow.length || (x_is_step && x.length <= FEW_POINTS);
  const symbol = hollow.length ? hollow.map((is) => style.marker + (is ? "-open" : "")) : style.marker;
  return {
    name: asText(name),
    x,
    y: y.map(finiteOrGap),
    mode: dots ? "markers" : hasMarkers ? "lines+markers" : "lines",
    line: { color, width: faint ? 1 : 2, dash: style.dash },
    marker: { color, size: ticks ? 8 : 6, symbol },
  };
}

function band({ style, x, low = [], high }) {
  if (!low.length) return [];
  const edge = { x, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
  const fill = { fill: "tonexty", fillcolor: colour(style.colour, BAND_OPACITY) };
  return [
    { ...edge, y: low.map(finiteOrGap) },
    { ...edge, y: high.map(finiteOrGap), ...fill },
  ];
}

function xAxis({ x_title, log_x, ticks, x_is_step }) {
  if (!x_is_step && !ticks) return axis(x_title, { hoverformat: ".4~g", showline: true });
  const marks = ticks
    ? { tickvals: ticks.map(([at]) => at), ticktext: ticks.map(([, label]) => asText(label)) }
    : { hoverformat: ",d", autorangeoptions: { include: [0] } };
  return axis(x_title, { type: log_x ? "log" : "linear", showgrid: false, showline: true, ...marks });
}

function yAxis({ percent, log_y, y_include, y_title = "" }) {
  return axis(y_title, {
    type: log_y ? "log" : "linear",
    hoverformat: percent ? ".1%" : ".4~g",
    ...(log_y && { tickformat: "~g" }),
    ...(percent && { tickformat: ".1~%" }),
    // Not `range`: a range that changes while the run trains would undo the reader's zoom.
    ...(y_include && { autorangeoptions: { include: y_include } }),
  });
}

// The API spells non-finite numbers as strings.
export function finiteOrGap(value) {
  return typeof value === "number" ? value : null;
}

customElements.define("line-chart", LineChart);
