// Shows why something failed, for as long as that is true.

import { request, Unreachable } from "./api.js";
import { html } from "./elements.js";
import { root } from "./root.js";

const RETRY_MS = 1000;

const toast = document.querySelector("#toast p");
const shown = new WeakMap();

export function showFailure(error, place = toast) {
  place.replaceChildren(error.message);
  shown.set(place, error);
  if (error.status === 401) place.append(" ", html("a", { href: `${root}/login`, target: "_blank" }, "log in again in a new tab"), ".");
  if (error instanceof Unreachable) clearAfterOutage(error, place);
}

export function clearFailure(place = toast) {
  place.replaceChildren();
  shown.delete(place);
}

async function clearAfterOutage(error, place) {
  while (shown.get(place) === error) {
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    const isBack = await request("GET", `${root}/healthz`).catch(() => false);
    if (isBack && shown.get(place) === error) showFailure(new Error("The service is back. Try again."), place);
  }
}

document.querySelector("#toast button").addEventListener("click", () => clearFailure());
