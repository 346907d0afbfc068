// The upload of a dataset or a model.

import { upload } from "./api.js";
import { html } from "./elements.js";
import { clearFailure, showFailure } from "./failures.js";
import { root } from "./root.js";

const form = document.querySelector("#upload");
const { file, name } = form.elements;
const { adds, working } = form.dataset;
const button = form.querySelector("[type=submit]");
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
    if (!form.elements[field].checkVisibility() && form.elements[field].closest("#forecast-options")) continue;
    const values = form.elements[field].matches("textarea") ? value.split(/\r?\n/) : [value];
    for (const each of values) if (each !== "") fields.append(field, each);
  }
  if (!file.files.length) fields.delete("file");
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
  status.textContent = "";
  clearFailure(failure);
  for (const field of form.elements) field.ariaInvalid = null;
}

function reveal(field) {
  field.closest("details")?.setAttribute("open", "");
}

// The API names an option in backticks. Here it gets its field's label, which leads to the field.
function inTheFormsWords(message, named) {
  return message.split(/`(\w+)`/).map((part, index) => {
    const field = index % 2 && form.elements.namedItem(part);
    if (!field) return part;
    named.push(field);
    const link = html("button", { type: "button", class: "inline" }, field.labels[0].firstElementChild.textContent);
    link.addEventListener("click", () => field.focus());
    return link;
  });
}

function showRefusal(error) {
  if (!error.faults?.length) return showFailure(error, failure);
  const named = [];
  const lines = error.faults.map(({ place, message }) => {
    const option = place.split(".")[0];
    const isImplied = ["", "file"].includes(option) || message.includes(`\`${option}\``);
    return html("p", {}, ...inTheFormsWords(isImplied ? message : `\`${option}\`: ${message}`, named));
  });
  failure.replaceChildren(...lines);
  for (const field of named) {
    field.ariaInvalid = "true";
    reveal(field);
  }
  failure.scrollIntoView({ block: "nearest" });
  named[0]?.focus({ preventScroll: true });
}

// A browser will not read a file that has been saved since it was chosen.
async function requireUnchanged() {
  await file.files[0]?.slice(0, 1).arrayBuffer().catch(() => {
    file.value = "";
    file.focus();
    throw new Error("The file has changed since you chose it. Choose it again; the other fields stay as they are.");
  });
}

// The browser cannot point at an invalid field in a closed section.
form.addEventListener("invalid", ({ target }) => reveal(target), { capture: true });

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  setBusy(true);
  try {
    await requireUnchanged();
    const added = await upload(`${root}/api/v1/${adds}`, filledFields(), showProgress);
    location.assign(`${root}/${adds}/${encodeURIComponent(added.name)}`);
  } catch (error) {
    setBusy(false);
    showRefusal(error);
  }
});
addEventListener("pageshow", () => setBusy(false));
