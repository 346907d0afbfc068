// The series of the run on this page, as its event stream delivers them.

import { getJson } from "../api.js";

const OVERVIEW_POINTS = 2000;
const DETAIL_POINTS = 20_000;
const REDRAW_MS = 500;

const series = new Map();
let budget = OVERVIEW_POINTS;
let announced = -Infinity;
let announcing;

export function pointsOf(name) {
  return series.get(name) ?? { steps: [], values: [] };
}

// After a resume or a new connection steps come again, and replace the ones held.
export function addPoints(news) {
  for (const [name, added] of Object.entries(news)) {
    const held = pointsOf(name);
    const kept = held.steps.findLastIndex((step) => step < added.steps[0]) + 1;
    const joined = join(slice(held, 0, kept), added);
    series.set(name, joined.steps.length > 2 * budget ? thin(joined) : joined);
  }
  announce();
}

// The stream thins a long history. A zoom asks for more of it, once.
export async function loadDetail(address) {
  if (budget === DETAIL_POINTS) return;
  budget = DETAIL_POINTS;
  const detail = await getJson(`${address}?max_points=${DETAIL_POINTS}`);
  for (const [name, history] of Object.entries(detail.series)) {
    const held = pointsOf(name);
    const covered = held.steps.findLastIndex((step) => step <= history.steps.at(-1)) + 1;
    series.set(name, join(history, slice(held, covered)));
  }
  announce();
}

// The browser often shares its cores with the training, so the charts do not redraw for every event.
function announce() {
  clearTimeout(announcing);
  const wait = Math.max(announced + REDRAW_MS - performance.now(), 0);
  announcing = setTimeout(() => {
    announced = performance.now();
    document.dispatchEvent(new Event("points"));
  }, wait);
}

function slice({ steps, values }, start, end) {
  return { steps: steps.slice(start, end), values: values.slice(start, end) };
}

function join(first, second) {
  return { steps: first.steps.concat(second.steps), values: first.values.concat(second.values) };
}

// Keeps the lowest and the highest point of each stretch of steps, so that a spike survives.
function thin({ steps, values }) {
  const stretch = (2 * steps.at(-1)) / budget;
  const kept = new Set([0, steps.length - 1]);
  for (const members of Map.groupBy(steps.keys(), (index) => Math.floor(steps[index] / stretch)).values()) {
    kept.add(members.reduce((low, index) => (values[index] < values[low] ? index : low)));
    kept.add(members.reduce((high, index) => (values[index] > values[high] ? index : high)));
  }
  const order = [...kept].sort((first, second) => first - second);
  return { steps: order.map((index) => steps[index]), values: order.map((index) => values[index]) };
}
