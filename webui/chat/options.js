// The system prompt and the sampling that this page's requests carry.

import { field, html, numberInput, numberOf } from "../page/dom.js";
import { colourSwitch } from "../views/composer.js";

export function chatOptions() {
  const inputs = {
    system: html("textarea", { rows: 3 }),
    temperature: numberInput({ min: 0, step: "any", placeholder: "The model's" }),
    maxTokens: numberInput({ min: 1, placeholder: "The model's" }),
  };
  const { system, temperature, maxTokens } = inputs;
  const fields = html(
    "div.card.stack",
    field("System prompt", system),
    html("div.columns", field("Temperature", temperature), field("Max tokens", maxTokens)),
    colourSwitch(),
  );
  const element = html("details.popup", html("summary", "Options"), fields);
  const named = Object.entries(inputs);
  // Folded away, an old system prompt would steer every new chat unseen.
  const mark = () =>
    element.classList.toggle(
      "changed",
      named.some(([, input]) => input.value),
    );
  element.addEventListener("input", mark);
  document.addEventListener(
    "pointerdown",
    ({ target }) => (element.open &&= element.contains(target)),
  );
  element.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || !element.open) return;
    event.stopPropagation();
    element.open = false;
    element.firstChild.focus();
  });

  return {
    element,
    values: () => Object.fromEntries(named.map(([name, input]) => [name, input.value])),
    restore(valueOf) {
      for (const [name, input] of named) input.value = valueOf(name) ?? "";
      mark();
    },
    request(model, messages) {
      element.open = false;
      const opening = system.value.trim() ? [{ role: "system", content: system.value }] : [];
      return {
        model,
        messages: [...opening, ...messages],
        temperature: numberOf(temperature),
        max_tokens: numberOf(maxTokens),
      };
    },
  };
}
