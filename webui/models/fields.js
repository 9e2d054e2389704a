// Number fields for one section of a recipe.

import { field, html, numberInput, numberOf } from "../page/dom.js";
import { LABELS } from "../page/words.js";

/**
 * `limits` has each key's input attributes. A key that the recipe does not set is left empty, and
 * shows the value in force as its placeholder. `changes()` is a merge patch of what was changed.
 */
export function numberFields(recipe, section, limits) {
  const own = (key) => (recipe.explicit[section].includes(key) ? recipe[section][key] : null);
  const input = ([key, attributes]) => {
    const placeholder = (own(key) === null ? recipe[section][key] : null) ?? attributes.placeholder;
    const shown = { name: key, value: own(key), placeholder: placeholder ?? "Default" };
    return numberInput({ ...attributes, ...shown });
  };
  const inputs = Object.entries(limits).map(input);
  const changed = () => inputs.filter((each) => numberOf(each) !== own(each.name));
  return {
    fields: inputs.map((each) => field(LABELS[each.name], each)),
    changes: () => Object.fromEntries(changed().map((each) => [each.name, numberOf(each)])),
  };
}

export function fold(title, ...content) {
  return html("details.fold", html("summary", title), html("fieldset.stack", content));
}

export function samplingFields(recipe) {
  const share = { min: 0, max: 1, step: "any" };
  const { fields, changes } = numberFields(recipe, "sampling", {
    temperature: { min: 0, step: "any" },
    top_p: share,
    top_k: { min: -1 },
    min_p: share,
    repeat_penalty: { min: 0, step: "any" },
    presence_penalty: { min: -2, max: 2, step: "any" },
    max_tokens: { min: 1, placeholder: "No limit" },
    reasoning_budget: { min: 0, placeholder: "No limit" },
  });
  const hint = html("small", "Defaults for every client. A request's own values come first.");
  return { element: fold("Sampling", html("div.columns.narrow", fields), hint), changes };
}
