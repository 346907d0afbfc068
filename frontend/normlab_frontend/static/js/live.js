// Follows the event stream that the page names in <main data-events>.

import { addPoints } from "./charts/run-metrics.js";
import { refreshSoon } from "./refresh.js";

const RECONNECT_MS = 1000;
const CLOCK_TICK_MS = 60_000;

const main = document.querySelector("main");
const offline = document.querySelector("#offline");
let stream = null;
let ended = false;

function connect() {
  if (stream || ended || document.hidden) return;
  if (!main.dataset.events) {
    offline.hidden = true; // The page has turned into one with nothing to follow, such as a 404.
    return;
  }
  stream = new EventSource(main.dataset.events);
  stream.addEventListener("open", () => (offline.hidden = true));
  stream.addEventListener("metrics", (event) => addPoints(JSON.parse(event.data).series));
  for (const news of ["activity", "run", "log", "end"]) stream.addEventListener(news, refreshSoon);
  stream.addEventListener("end", () => {
    ended = true;
    disconnect();
  });
  stream.addEventListener("error", () => {
    offline.hidden = false;
    // The browser tries again by itself, unless it got an answer: a proxy's 502, or a 401.
    if (stream.readyState !== EventSource.CLOSED) return;
    disconnect();
    refreshSoon();
    setTimeout(connect, RECONNECT_MS);
  });
}

function disconnect() {
  stream?.close();
  stream = null;
}

if (main.dataset.events) {
  connect();
  // A browser has six connections for all tabs of a site, so only the visible ones may hold one.
  document.addEventListener("visibilitychange", () => (document.hidden ? disconnect() : connect()));
  // A tracked run that fell silent has ended, until it is heard from again.
  new MutationObserver(() => {
    ended = false;
    connect();
  }).observe(main, { attributeFilter: ["data-reported-step"] });
  // "5 min ago" grows stale with no news at all.
  setInterval(() => document.hidden || refreshSoon(), CLOCK_TICK_MS);
}
