// Small controls that need no server: the theme, and copying code.

import { root } from "./root.js";

const YEAR_SECONDS = 365 * 24 * 3600;
const COPIED_MS = 1500;

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const announceTheme = () => document.dispatchEvent(new Event("themechange"));
systemIsDark.addEventListener("change", announceTheme);

document.querySelector("#theme").addEventListener("click", () => {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : systemIsDark.matches;
  dataset.theme = isDark ? "light" : "dark";
  // In a cookie, so that the next page arrives in this theme and does not flash.
  document.cookie = `normlab_theme=${dataset.theme}; path=${root}/; max-age=${YEAR_SECONDS}; samesite=lax`;
  announceTheme();
});

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  const code = target.closest(".code").querySelector("pre");
  // Over plain HTTP from another machine there is no clipboard to write to.
  if (!navigator.clipboard) return getSelection().selectAllChildren(code);
  await navigator.clipboard.writeText(code.textContent);
  target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy"), COPIED_MS);
});
