// Buttons that call the API: <button data-request="POST /api/v1/runs/7/pause">, optionally with
// data-body (JSON), data-confirm (a question) and data-then (the list to go to afterwards).
// Several addresses after the method are called in turn. A form with data-request sends its fields as the body.

import { pageOf, requestOnce } from "./api.js";
import { clearFailure, showFailure } from "./failures.js";
import { asLastSeen } from "./navigation.js";
import { holdRefreshes, refresh } from "./refresh.js";

const dialog = document.querySelector("#confirm");
const pending = new WeakSet();

function confirmed(button) {
  dialog.querySelector("p").textContent = button.dataset.confirm;
  dialog.querySelector("[value=yes]").textContent = button.textContent;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

function showSecret(token) {
  document.querySelector("#secret pre").textContent = token;
  document.querySelector("#secret").scrollIntoView({ block: "center" });
}

async function perform({ request: line, body, then }) {
  const [method, ...addresses] = line.split(" ");
  const release = then ? await holdRefreshes() : null;
  try {
    let answer;
    for (const address of addresses) answer = await requestOnce(method, address, body);
    if (then) return location.assign(asLastSeen(then));
    const made = answer.status === 201 ? await answer.json() : {};
    if (made.runs) return location.assign(pageOf(made));
    if (made.token) showSecret(made.token);
  } catch (error) {
    release?.();
    showFailure(error);
  }
  await refresh();
}

document.addEventListener("click", async ({ target, detail: clicks }) => {
  const button = target.closest("button[data-request]");
  if (!button || clicks > 1 || pending.has(button)) return;
  const action = { ...button.dataset }; // A refresh may change the button while the question is open.
  if (action.confirm && !(await confirmed(button))) return;
  clearFailure();
  pending.add(button);
  button.ariaBusy = "true";
  await perform(action);
  pending.delete(button);
  button.ariaBusy = null;
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!form.matches("[data-request]")) return;
  if (form.method !== "dialog") event.preventDefault();
  clearFailure();
  perform({ ...form.dataset, body: JSON.stringify(Object.fromEntries(new FormData(form))) });
});
