// The new experiment page: the form writes the spec, and the server checks the spec as it is typed.

import { showFailure } from "./actions.js";
import { pageOf, request } from "./api.js";
import { morph } from "./morph.js";

const TYPING_PAUSE_MS = 250;

const form = document.querySelector("#recipe");
const editor = document.querySelector("#spec");
const gutter = document.querySelector("#gutter");
const preview = document.querySelector("#preview");
const submit = document.querySelector("#submit");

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
  return ask("GET", `/experiments/new/spec?${choices}`, undefined, (text) => {
    editor.value = text;
    return checkSpec();
  });
}

function checkSpec() {
  return ask("POST", "/experiments/new/preview", editor.value, (html) => {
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
  form.querySelector("fieldset").disabled = locked;
  form.querySelector("#locked").hidden = !locked;
}

function afterTyping(work) {
  newestRound++;
  preview.ariaBusy = "true";
  clearTimeout(typing);
  typing = setTimeout(work, TYPING_PAUSE_MS);
}

function noteEdit() {
  lockForm(true);
  numberLines();
  afterTyping(checkSpec);
}

form.addEventListener("input", () => afterTyping(writeSpec));
form.addEventListener("submit", (event) => {
  event.preventDefault();
  lockForm(false);
  writeSpec();
});

editor.addEventListener("input", noteEdit);
// After Back, the browser puts the typed text in again.
addEventListener("pageshow", () => editor.value === editor.defaultValue || noteEdit());

preview.addEventListener("click", ({ target }) => {
  const place = target.closest("[data-line]");
  if (place) selectLine(+place.dataset.line);
});

submit.addEventListener("click", async ({ detail: clicks }) => {
  if (clicks > 1) return;
  submit.disabled = true;
  try {
    clearTimeout(typing);
    await (form.querySelector("fieldset").disabled ? checkSpec() : writeSpec());
    const fault = preview.querySelector("[data-tone=error]");
    if (fault) return fault.focus();
    const answer = await request("POST", "/api/v1/experiments", { body: editor.value });
    location.assign(pageOf(await answer.json()));
  } catch (error) {
    showFailure(error);
  } finally {
    submit.disabled = false;
  }
});

numberLines();
