// Light or dark: the system's choice, until the button overrides it.

import { iconButton } from "./dom.js";
import { recall, remember } from "./storage.js";

const MOON = "M20 14.5A8.5 8.5 0 0 1 9.5 4a8.5 8.5 0 1 0 10.5 10.5z";

export function mountThemeButton(place) {
  const root = document.documentElement;
  root.dataset.theme = recall("theme") ?? "";

  function toggle() {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const next = (root.dataset.theme || system) === "dark" ? "light" : "dark";
    root.dataset.theme = next === system ? "" : next;
    remember("theme", root.dataset.theme);
  }

  place.append(iconButton("Switch between light and dark", MOON, toggle));
}
