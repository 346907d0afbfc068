// Filters, tabs and sorting live in the address. Changing one morphs the page instead of loading it.

import { refresh } from "./refresh.js";
import { root } from "./root.js";
import { recall, remember } from "./session.js";

const TYPING_PAUSE_MS = 200;

// A run is opened from either of the first two.
const LISTS = { [`${root}/`]: "work", [`${root}/runs`]: "work", [`${root}/datasets`]: "datasets", [`${root}/models`]: "models" };

let typing;

// The list as the reader left it, with its search, filters and order.
export function asLastSeen(list) {
  return recall(`list of ${LISTS[list]}`) ?? list;
}

addEventListener("pagehide", () => {
  if (location.pathname in LISTS) remember(`list of ${LISTS[location.pathname]}`, location.pathname + location.search);
});

function show(address) {
  history.replaceState(null, "", address);
  refresh();
}

function applyFilters(form) {
  const filled = [...new FormData(form)].filter(([, value]) => value !== "");
  show(filled.length ? `?${new URLSearchParams(filled)}` : location.pathname);
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[data-in-place]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  show(link.href);
});

document.addEventListener("input", ({ target }) => {
  if (!target.form?.matches("[data-filters]")) return;
  clearTimeout(typing);
  typing = setTimeout(applyFilters, target.type === "search" ? TYPING_PAUSE_MS : 0, target.form);
});

document.addEventListener("submit", (event) => {
  if (!event.target.matches("[data-filters]")) return;
  event.preventDefault();
  applyFilters(event.target);
});
