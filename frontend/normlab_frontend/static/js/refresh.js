// Renders the current address again on the server, and morphs the page into the answer.

import { morph } from "./morph.js";

const SHORTEST_REST_MS = 400;

let latest = Promise.resolve();
let busy = false;
let wanted = false;
let held = false;

// For the reader's own actions. Refreshes queue up, so an older answer never replaces a newer one.
export function refresh() {
  latest = latest.then(load);
  return latest;
}

// For news from the server, however much of it comes. A page that is slow to render rests longer.
export async function refreshSoon() {
  wanted = true;
  if (busy) return;
  busy = true;
  while (wanted) {
    wanted = false;
    const began = performance.now();
    await refresh();
    const rest = Math.max(SHORTEST_REST_MS, 2 * (performance.now() - began));
    await new Promise((resolve) => setTimeout(resolve, rest));
  }
  busy = false;
}

// Stops refreshing a page whose subject is about to be deleted. Returns the way to start again.
export async function holdRefreshes() {
  held = true;
  await latest;
  return () => (held = false);
}

async function load() {
  if (held) return;
  const address = location.href;
  let answer, html;
  try {
    answer = await fetch(address, { headers: { Accept: "text/html" } });
    html = await answer.text();
  } catch {
    return; // The event stream notices an outage too, and refreshes when it is over.
  }
  if (answer.status >= 500 || address !== location.href) return;
  if (answer.redirected) return location.assign(answer.url);
  const page = new DOMParser().parseFromString(html, "text/html");
  document.title = page.title;
  morph(document.querySelector("main"), page.querySelector("main"));
  document.dispatchEvent(new Event("refreshed"));
}
