// The runs that are ticked for a comparison. They stay ticked from page to page, and under any filter.
// The boxes arrive disabled, since a tick before this script has run would be lost.

import { getJson } from "./api.js";
import { root } from "./root.js";
import { recall, remember } from "./session.js";

const NAME = "selected runs";

const boxes = () => [...document.querySelectorAll("input[data-run]")];

function select(ids) {
  remember(NAME, [...new Set(ids)]);
  showSelection();
}

function showSelection() {
  const controls = document.querySelector("#selection");
  if (!controls) return;
  const ids = recall(NAME) ?? [];
  const isFull = ids.length >= +controls.dataset.most;
  for (const box of boxes()) {
    box.checked = ids.includes(box.dataset.run);
    box.disabled = isFull && !box.checked;
  }
  const ticked = boxes().filter((box) => box.checked).length;
  const all = document.querySelector("[data-select-all]");
  const areAll = ticked === boxes().length;
  if (all) Object.assign(all, { checked: areAll, indeterminate: ticked > 0 && !areAll, disabled: false });
  const elsewhere = ids.length > ticked ? `, ${ids.length - ticked} not in this list` : "";
  const limit = isFull ? ", the most that can be compared" : "";
  controls.querySelector("output").value = ids.length ? `${ids.length} selected${elsewhere}${limit}` : "";
  controls.querySelector("[data-clears]").hidden = controls.querySelector("[data-compares]").disabled = !ids.length;
}

document.addEventListener("change", ({ target }) => {
  if (!target.matches("input[data-run], [data-select-all]")) return;
  const changed = (target.dataset.run ? [target] : boxes()).map((box) => box.dataset.run);
  const ids = recall(NAME) ?? [];
  const wanted = target.checked ? [...new Set([...ids, ...changed])] : ids.filter((id) => !changed.includes(id));
  select(wanted.slice(0, +document.querySelector("#selection").dataset.most));
});

document.addEventListener("click", ({ target }) => {
  if (target.matches("[data-clears]")) select([]);
  if (target.matches("[data-compares]")) location.assign(`${root}/compare?run=${recall(NAME).join("&run=")}`);
});

// A ticked run that is not in this list may have been deleted, here or anywhere else.
async function dropDeleted() {
  const listed = boxes().map((box) => box.dataset.run);
  const unlisted = (recall(NAME) ?? []).filter((id) => !listed.includes(id));
  if (!unlisted.length || !document.querySelector("#selection")) return;
  // If the service is away, the next refresh asks again.
  const deleted = await getJson(`${root}/compare/deleted?run=${unlisted.join("&run=")}`).catch(() => []);
  select(recall(NAME).filter((id) => !deleted.includes(+id)));
}

function update() {
  showSelection();
  dropDeleted();
}

document.addEventListener("refreshed", update);
addEventListener("pageshow", update);
showSelection();
