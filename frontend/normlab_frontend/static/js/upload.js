// The upload of a dataset or a model.

import { upload } from "./api.js";

const form = document.querySelector("#upload");
const { file, name } = form.elements;
const { adds, working } = form.dataset;
const button = form.querySelector("button");
const progress = form.querySelector("progress");
const status = form.querySelector("[role=status]");
const failure = form.querySelector("[role=alert]");

let suggestedName = "";

file.addEventListener("change", () => {
  if (name.value !== suggestedName) return;
  const stem = file.files[0]?.name.split(".")[0] ?? "";
  name.value = suggestedName = (stem.match(/[\p{L}\p{N}_]+/gu) ?? []).join("-");
});

function filledFields() {
  const fields = new FormData();
  for (const [field, value] of new FormData(form)) {
    const values = form.elements[field].matches("textarea") ? value.split(/\r?\n/) : [value];
    for (const each of values) if (each !== "") fields.append(field, each);
  }
  return fields;
}

function showProgress(share) {
  if (share < 1) {
    progress.value = share;
    status.textContent = `Uploading, ${Math.floor(100 * progress.value)}%`;
  } else {
    progress.removeAttribute("value");
    status.textContent = working;
  }
}

function setBusy(busy) {
  button.disabled = busy;
  progress.hidden = !busy;
  progress.value = 0;
  status.textContent = failure.textContent = "";
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  setBusy(true);
  try {
    const added = await upload(`/api/v1/${adds}`, filledFields(), showProgress).finally(() => setBusy(false));
    location.assign(`/${adds}/${encodeURIComponent(added.name)}`);
  } catch (error) {
    failure.textContent = error.message;
  }
});
