// What a tab keeps from one page to the next. Services under other prefixes share the storage.

import { root } from "./root.js";

export function recall(name) {
  return JSON.parse(sessionStorage.getItem(root + name));
}

export function remember(name, value) {
  sessionStorage.setItem(root + name, JSON.stringify(value));
  return value;
}

export function forget(name) {
  sessionStorage.removeItem(root + name);
}

// `crypto.randomUUID` is missing over plain HTTP.
export function randomId() {
  return crypto.getRandomValues(new Uint32Array(4)).join("-");
}
