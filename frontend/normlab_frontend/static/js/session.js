// What a tab keeps from one page to the next.

export function recall(name) {
  return JSON.parse(sessionStorage.getItem(name));
}

export function remember(name, value) {
  sessionStorage.setItem(name, JSON.stringify(value));
  return value;
}

export function forget(name) {
  sessionStorage.removeItem(name);
}

// `crypto.randomUUID` is missing over plain HTTP.
export function randomId() {
  return crypto.getRandomValues(new Uint32Array(4)).join("-");
}
