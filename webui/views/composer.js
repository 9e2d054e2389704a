// The box in which a prompt is written, sent and stopped.

import { html } from "../page/dom.js";
import { recall, remember } from "../page/storage.js";
import { onChange, state } from "../server/state.js";

/**
 * `send(text, signal)` resolves when its work has ended. The result's `run(work)` does other work
 * under the same Stop button. `above` stands over the text, and `hasMore()` says whether it holds
 * something to send.
 */
export function composer({ label, action, rows, tools, send, above, hasMore = () => false }) {
  const input = html("textarea.home", { rows, "aria-label": label, placeholder: `${label}…` });
  const submit = html("button.primary", action);
  const form = html("form.composer.card", above, input, html("div.composer-bar", tools, submit));
  let running = null;
  const stop = () => running?.abort();

  function drawButton() {
    submit.textContent = running ? "Stop" : action;
    submit.disabled = !state.model && !running;
  }

  async function run(work) {
    if (running || !state.model || !form.reportValidity()) return;
    running = new AbortController();
    drawButton();
    try {
      await work(running.signal);
    } finally {
      running = null;
      drawButton();
    }
  }

  submit.addEventListener("click", (event) => {
    if (!running) return;
    event.preventDefault();
    stop();
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (input.value.trim() || hasMore()) run((signal) => send(input.value, signal));
    else input.focus();
  });
  // Enter in another field would press the button, which may be Stop.
  form.addEventListener("keydown", (event) => {
    if (running && event.key === "Enter" && event.target.matches("input")) event.preventDefault();
  });
  submitOnEnter(input);
  document.addEventListener("keydown", (event) => {
    const inFront = form.checkVisibility() && !document.querySelector("dialog[open]");
    if (event.key === "Escape" && inFront) stop();
  });
  onChange(drawButton);
  return { form, input, run, stop };
}

export function submitOnEnter(textarea) {
  textarea.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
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
