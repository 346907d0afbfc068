// Sends a file, a typed row or a prompt to a run's model. The server renders the prediction that the address names.

import { getJson, request, upload } from "./api.js";
import { clearFailure, showFailure } from "./failures.js";
import { refresh } from "./refresh.js";

const RETRY_MS = 1000;
const FOR_FILES = ["encoding", "sheet", "delimiter", "header"];

let following = false;

// A typed row is sent as JSON, so only what is inside its cells can be written otherwise.
function readingOptions(isTyped) {
  const fields = [...document.querySelectorAll("#predict-options [name]")];
  const used = fields.filter(({ name, value }) => value && !(isTyped && FOR_FILES.includes(name)));
  return Object.fromEntries(used.map(({ name, value }) => [name, value]));
}

async function predict(body, query = {}) {
  const section = document.querySelector("#predict");
  const progress = section.querySelector("#predict-upload progress");
  const ref = section.querySelector("#predict-ref").value;
  // Most predictions are finished within this second, and the page is then rendered only once.
  const parameters = new URLSearchParams({ ...readingOptions(typeof body === "string"), ...query, ...(ref && { ref }), wait: 1 });
  clearFailure();
  progress.removeAttribute("value");
  progress.hidden = false;
  try {
    const prediction = await upload(`${section.dataset.predictions}?${parameters}`, body, (share) =>
      share < 1 ? (progress.value = share) : progress.removeAttribute("value"),
    );
    const address = new URL(location);
    address.searchParams.set("prediction", prediction.id);
    history.replaceState(null, "", address);
    await refresh();
    if (document.querySelector("#prediction .notice.error b")) document.querySelector("#predict-options")?.setAttribute("open", "");
    document.querySelector("#prediction")?.scrollIntoView({ block: "nearest" });
  } catch (error) {
    showFailure(error);
  }
  progress.hidden = true;
}

async function generate(form) {
  const [button, output] = form.querySelectorAll("button, output");
  const ref = document.querySelector("#predict-ref").value;
  const body = JSON.stringify(Object.fromEntries([...new FormData(form)].filter(([, value]) => value)));
  const address = `${form.dataset.address}?${new URLSearchParams(ref && { ref })}`;
  clearFailure();
  button.disabled = true;
  try {
    const answer = await request("POST", address, { body, headers: { "Content-Type": "application/json" } });
    output.textContent = (await answer.json()).text;
  } catch (error) {
    showFailure(error);
  }
  button.disabled = false;
}

async function follow() {
  if (following) return;
  following = true;
  for (let shown; (shown = document.querySelector("#prediction[data-unfinished]")); await refresh()) {
    await getJson(`${shown.dataset.unfinished}?wait=1`).catch(() => new Promise((retry) => setTimeout(retry, RETRY_MS)));
  }
  following = false;
}

document.addEventListener("change", ({ target }) => {
  if (!target.matches("#predict input[type=file]") || !target.files.length) return;
  const form = new FormData();
  for (const file of target.files) form.append("file", file);
  target.value = ""; // So that the same file can be chosen again.
  predict(form);
});

document.addEventListener("submit", (event) => {
  if (!event.target.matches("#predict-row, #generate")) return;
  event.preventDefault();
  if (event.target.matches("#generate")) return generate(event.target);
  const cells = [...event.target.querySelectorAll("[data-column]")].map((field) => [field.dataset.column, field.value]);
  predict(JSON.stringify([Object.fromEntries(cells)]), { name: "Typed row" });
});

// An unfinished prediction can also appear by a link, or with the page itself.
new MutationObserver(follow).observe(document.querySelector("main"), {
  subtree: true,
  childList: true,
  attributeFilter: ["data-unfinished"],
});
follow();
