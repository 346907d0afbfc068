// Requests to the service. A failure becomes an Error whose message is fit to show.

export const UNREACHABLE = "The service cannot be reached. Check that it is running, then try again.";

export async function request(method, address, options = {}) {
  const answer = await fetch(address, { method, ...options }).catch(() => {
    throw new Error(UNREACHABLE);
  });
  if (!answer.ok) throw new Error(describeProblem(answer.status, await answer.text()));
  return answer;
}

// A POST that reports the share of its body that has been sent, which fetch cannot.
export function upload(address, body, onProgress) {
  return new Promise((resolve, reject) => {
    const post = new XMLHttpRequest();
    post.upload.addEventListener("progress", ({ loaded, total }) => onProgress(loaded / total));
    post.addEventListener("loadend", () => {
      if (post.status === 201) resolve(JSON.parse(post.response));
      else reject(new Error(post.status ? describeProblem(post.status, post.response) : UNREACHABLE));
    });
    post.open("POST", address);
    post.send(body);
  });
}

export async function getJson(address) {
  return (await request("GET", address)).json();
}

export function describeProblem(status, body) {
  try {
    return JSON.parse(body).detail;
  } catch {
    return `The request failed with status ${status}.`; // A proxy's answer, not the service's.
  }
}

// Where to go after submitting: a lone run has more to show than its experiment.
export function pageOf(experiment) {
  return experiment.runs.length === 1 ? `/runs/${experiment.runs[0].id}` : `/experiments/${experiment.id}`;
}
