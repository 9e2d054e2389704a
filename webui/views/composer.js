// The box in which a prompt is written, sent and stopped.

import { html } from "../page/dom.js";
import { recall, remember } from "../page/storage.js";
import { onChange, state } from "../server/state.js";

/** `send(text, signal)` resolves when its work has ended. */
export function composer({ label, action, rows, tools, send }) {
  const input = html("textarea", { rows, "aria-label": label, placeholder: `${label}…` });
  const submit = html("button.primary", action);
  const bar = html("div.composer-bar", tools, submit);
  const form = html("form.composer.card", input, bar);
  let running = null;

  async function start() {
    if (running || !state.model || !input.value.trim()) return input.focus();
    running = new AbortController();
    submit.textContent = "Stop";
    try {
      await send(input.value, running.signal);
    } finally {
      running = null;
      submit.textContent = action;
    }
  }

  submit.addEventListener("click", (event) => {
    if (!running) return;
    event.preventDefault();
    running.abort();
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    start();
  });
  // The browser cannot point at a bad field that is folded away.
  form.addEventListener(
    "invalid",
    (e) => e.target.closest("details")?.setAttribute("open", ""),
    true,
  );
  form.addEventListener("keydown", (event) => {
    if (event.key === "Escape") running?.abort();
    if (event.key === "Enter" && event.target === input && !event.shiftKey && !event.isComposing) {
      event.preventDefault();
      form.requestSubmit();
    }
  });
  onChange(() => (submit.disabled = !state.model && !running));
  return { form, input, stop: () => running?.abort() };
}

export function colourSwitch() {
  const box = html("input.colour-switch", { type: "checkbox" });
  function apply() {
    const on = recall("colours") !== "off";
    document.body.classList.toggle("coloured", on);
    for (const each of [box, ...document.querySelectorAll(".colour-switch")]) each.checked = on;
  }
  box.addEventListener("change", () => {
    remember("colours", box.checked ? "" : "off");
    apply();
  });
  apply();
  return html("label.check", box, "Colour by source");
}
