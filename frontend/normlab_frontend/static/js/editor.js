// The new experiment page: the form writes the spec, and the server checks the spec as it is typed.

import { pageOf, request, requestOnce } from "./api.js";
import { clearFailure, showFailure } from "./failures.js";
import { morph } from "./morph.js";
import { root } from "./root.js";
import { randomId, recall, remember } from "./session.js";

const TYPING_PAUSE_MS = 250;

const form = document.querySelector("#recipe");
const editor = document.querySelector("#spec");
const gutter = document.querySelector("#gutter");
const preview = document.querySelector("#preview");
const submit = document.querySelector("#submit");
const undo = document.querySelector("#undo");
const fields = form.querySelector("fieldset");

// Each visit has its own draft, which a reload or Back finds again.
if (!history.state) history.replaceState(`draft ${randomId()}`, "");

let replacedText = null;
let typing;
let newestRound = 0;

// Runs one round trip. `show` gets the answer's text, unless a later round has begun meanwhile.
async function ask(method, address, body, show) {
  const round = ++newestRound;
  preview.ariaBusy = "true";
  try {
    const text = await (await request(method, address, { body })).text();
    if (round === newestRound) await show(text);
  } catch (error) {
    showFailure(error);
  }
  if (round === newestRound) preview.ariaBusy = "false";
}

function writeSpec() {
  const choices = new URLSearchParams(new FormData(form));
  return ask("GET", `${root}/experiments/new/spec?${choices}`, undefined, (text) => {
    editor.value = text;
    saveDraft();
    return checkSpec();
  });
}

function checkSpec() {
  return ask("POST", `${root}/experiments/new/preview`, editor.value, (html) => {
    morph(preview.firstElementChild, new DOMParser().parseFromString(html, "text/html").body.firstChild);
    numberLines();
  });
}

function numberLines() {
  const marks = new Map([...preview.querySelectorAll("[data-line]")].map((at) => [+at.dataset.line, at]));
  const numbers = editor.value.split("\n").map((_, index) => {
    const number = document.createElement("span");
    number.textContent = index + 1;
    number.className = marks.get(index + 1)?.dataset.tone ?? "";
    return number;
  });
  gutter.replaceChildren(...numbers);
  editor.rows = numbers.length + 1;
}

function selectLine(line) {
  const lines = editor.value.split("\n");
  const start = lines.slice(0, line - 1).reduce((sum, text) => sum + text.length + 1, 0);
  editor.focus();
  editor.setSelectionRange(start, start + (lines[line - 1] ?? "").length);
}

// Once the spec is edited by hand the form is locked, so that it cannot overwrite those edits.
function lockForm(locked) {
  fields.disabled = locked;
  form.querySelector("#locked").hidden = !locked;
  undo.hidden = locked || replacedText === null;
}

function saveDraft() {
  const choices = [...fields.querySelectorAll("input, select")].map(({ value, checked }) => ({ value, checked }));
  remember(history.state, { text: editor.value, locked: fields.disabled, choices, replacedText });
}

function restoreDraft(draft) {
  fields.querySelectorAll("input, select").forEach((field, index) => Object.assign(field, draft.choices[index]));
  ({ text: editor.value, replacedText } = draft);
  lockForm(draft.locked);
  checkSpec();
}

function afterTyping(work) {
  newestRound++;
  preview.ariaBusy = "true";
  clearTimeout(typing);
  typing = setTimeout(work, TYPING_PAUSE_MS);
}

function noteEdit() {
  lockForm(true);
  saveDraft();
  numberLines();
  afterTyping(checkSpec);
}

form.addEventListener("input", ({ target }) => {
  // Every other network needs images.
  if (target.name === "dataset" && !target.selectedOptions[0].matches("[data-images]")) form.elements.preset.value = "mlp";
  afterTyping(writeSpec);
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (fields.disabled) {
    // Otherwise it was Enter in a field, and the spec is the form's already.
    replacedText = editor.value;
    lockForm(false);
  }
  writeSpec();
});

undo.querySelector("button").addEventListener("click", () => {
  editor.value = replacedText;
  noteEdit();
});

editor.addEventListener("input", noteEdit);

preview.addEventListener("click", ({ target }) => {
  const place = target.closest("[data-line]");
  if (place) selectLine(+place.dataset.line);
});

submit.addEventListener("click", async ({ detail: clicks }) => {
  if (clicks > 1) return;
  submit.disabled = true;
  clearFailure();
  try {
    clearTimeout(typing);
    await (fields.disabled ? checkSpec() : writeSpec());
    const fault = preview.querySelector("[data-tone=error]");
    if (fault) return fault.focus();
    const answer = await requestOnce("POST", `${root}/api/v1/experiments`, editor.value);
    location.assign(pageOf(await answer.json()));
  } catch (error) {
    showFailure(error);
  } finally {
    submit.disabled = false;
  }
});

if (recall(history.state)) restoreDraft(recall(history.state));
numberLines();
