// The upload of a dataset or a model. XMLHttpRequest, as fetch cannot report the progress of what it sends.

import { describeProblem, UNREACHABLE } from "./api.js";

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

function showProgress({ loaded, total }) {
  if (loaded < total) {
    progress.value = loaded / total;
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

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const upload = new XMLHttpRequest();
  upload.upload.addEventListener("progress", showProgress);
  upload.addEventListener("loadend", () => {
    setBusy(false);
    if (upload.status === 201) {
      return location.assign(`/${adds}/${encodeURIComponent(JSON.parse(upload.response).name)}`);
    }
    failure.textContent = upload.status ? describeProblem(upload.status, upload.response) : UNREACHABLE;
  });
  setBusy(true);
  upload.open("POST", `/api/v1/${adds}`);
  upload.send(filledFields());
});
