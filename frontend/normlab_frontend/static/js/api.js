// Requests to the service. A failure becomes an Error whose message is fit to show.

import { root } from "./root.js";
import { forget, randomId, recall, remember } from "./session.js";

export class Unreachable extends Error {
  message = "The service cannot be reached. Check that it is running, then try again.";
}

// The service's own answer. `faults` have a `place` and a `message` each.
export class Refusal extends Error {
  constructor(status, body) {
    const { detail, errors = [] } = problemIn(body) ?? { detail: `The request failed with status ${status}.` };
    super(status === 401 ? "Your login has ended. What is on this page stays while you" : detail);
    Object.assign(this, { status, faults: errors });
  }
}

function problemIn(body) {
  try {
    return JSON.parse(body);
  } catch {
    return null; // A proxy's answer, not the service's.
  }
}

export async function request(method, address, options = {}) {
  const answer = await fetch(address, { method, ...options }).catch(() => {
    throw new Unreachable();
  });
  if (!answer.ok) throw new Refusal(answer.status, await answer.text());
  return answer;
}

// Until the reader has been taken to its result, the same request has the same key, and so queues nothing new.
export async function requestOnce(method, address, body) {
  const name = `key ${address} ${body}`;
  const key = recall(name) ?? remember(name, randomId());
  const answer = await request(method, address, { body, headers: { "Idempotency-Key": key } });
  addEventListener("pagehide", () => forget(name), { once: true });
  return answer;
}

// A POST that reports the share of its body that has been sent, which fetch cannot.
export function upload(address, body, onProgress) {
  return new Promise((resolve, reject) => {
    const post = new XMLHttpRequest();
    post.upload.addEventListener("progress", ({ loaded, total }) => onProgress(loaded / total));
    post.addEventListener("loadend", () => {
      if (post.status === 201) resolve(JSON.parse(post.response));
      else reject(post.status ? new Refusal(post.status, post.response) : new Unreachable());
    });
    post.open("POST", address);
    post.send(body);
  });
}

export async function getJson(address) {
  return (await request("GET", address)).json();
}

// Where to go after submitting: a lone run has more to show than its experiment.
export function pageOf(experiment) {
  return experiment.runs.length === 1 ? `${root}/runs/${experiment.runs[0].id}` : `${root}/experiments/${experiment.id}`;
}
