// The dialog that edits the name, tags and notes of a run or an experiment.

import { request } from "./api.js";
import { clearFailure, showFailure } from "./failures.js";
import { refresh } from "./refresh.js";

document.addEventListener("click", ({ target }) => {
  if (target.matches("[data-closes]")) target.closest("dialog").close();
  if (!target.matches("[data-opens]")) return;
  const dialog = document.getElementById(target.dataset.opens);
  dialog.querySelectorAll("output").forEach((output) => clearFailure(output));
  dialog.querySelector("form").reset();
  dialog.showModal();
});

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.matches("[data-labels]")) return;
  event.preventDefault();
  const { name, tags, notes, priority } = Object.fromEntries(new FormData(form));
  const body = JSON.stringify({ name, notes, priority: priority || null, tags: tags.split(",").filter((tag) => tag.trim()) });
  try {
    await request("PATCH", form.dataset.labels, { body });
  } catch (error) {
    return showFailure(error, form.querySelector("output"));
  }
  form.closest("dialog").close();
  await refresh();
});
