// Plotly, loaded by the first chart that needs it, and the house style for its figures.

const LABEL_SIZE = 11.5;
const LONGEST_LABEL = 60;

let loading;

export function loadPlotly() {
  loading ??= new Promise((resolve, reject) => {
    const script = document.createElement("script");
    script.src = document.querySelector("meta[name=plotly]").content;
    script.onload = () => resolve(window.Plotly);
    script.onerror = () => {
      loading = undefined;
      reject(new Error("The charts could not be loaded."));
    };
    document.head.append(script);
  });
  return loading;
}

// Plotly reads tags and links in every label.
export function asText(label) {
  const short = label.length > LONGEST_LABEL ? `${label.slice(0, LONGEST_LABEL)}…` : label;
  return short.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

// A colour of tokens.css, as the present theme resolves it.
export function colour(token, opacity = 1) {
  const probe = document.querySelector("#colour-probe");
  probe.style.color = `var(--${token})`;
  const [red, green, blue] = getComputedStyle(probe).color.match(/[\d.]+/g);
  return `rgba(${red}, ${green}, ${blue}, ${opacity})`;
}

export function axis(title, options = {}) {
  return {
    title: { text: asText(title), standoff: 6, font: { size: LABEL_SIZE } },
    gridcolor: colour("grid"),
    linecolor: colour("line-strong"),
    showline: false,
    zeroline: false,
    ticks: "",
    automargin: true,
    ticklabelstandoff: 6,
    nticks: 7,
    exponentformat: "power",
    minexponent: 6,
    minorloglabels: "complete",
    separatethousands: true,
    spikecolor: colour("line-strong"),
    spikethickness: -2,
    spikedash: "solid",
    ...options,
  };
}

export function baseLayout() {
  const family = getComputedStyle(document.body).fontFamily;
  return {
    font: { family, size: LABEL_SIZE, color: colour("muted") },
    paper_bgcolor: "rgba(0, 0, 0, 0)",
    plot_bgcolor: "rgba(0, 0, 0, 0)",
    margin: { t: 8, r: 10, b: 36, l: 32 },
    showlegend: false,
    // On a touch screen a drag has to scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    hoverlabel: {
      bgcolor: colour("surface"),
      bordercolor: colour("line-strong"),
      font: { family, size: 12, color: colour("ink") },
      namelength: -1, // Plotly would cut in the middle of an entity.
    },
  };
}
