// The context size and what runs on the GPU, with the plan that follows from them.

import { field, html, notice, numberInput, numberOf, select, show } from "../page/dom.js";
import { post, wasAborted } from "../server/api.js";
import { fold, numberFields } from "./fields.js";
import { placementFigure } from "./placement.js";
import { LABELS, inFormWords } from "../page/words.js";

const TYPING_MS = 500;
const EXPERTS = { fitted: "Those that do not fit", all: "All", some: "Those of the first layers" };

/** `wanted()` gives the whole form's request, or null while a field is not valid. */
export function memoryFields(recipe, wanted) {
  const numbers = numberFields(recipe, "recipe_options", {
    ctx_size: { min: 1, placeholder: "As much as fits" },
    gpu_layers: { min: -1, placeholder: "As many as fit" },
  });
  const experts = expertFields(recipe.recipe_options.cpu_moe_layers);
  const picture = html("div.plan", { role: "status" });
  const columns = html(
    "div.columns.halves",
    numbers.fields,
    recipe.has_experts !== false && experts.fields,
  );
  const element = fold("Context and memory", columns, picture);
  let timer = null;
  let planning = null;
  let planned = null;

  async function plan() {
    const body = wanted();
    if (!element.open || !body || JSON.stringify(body) === planned) return;
    planned = JSON.stringify(body);
    close();
    const { signal } = (planning = new AbortController());
    if (!picture.querySelector("figure")) show(picture, notice("plain", "Working out what fits…"));
    picture.ariaBusy = "true";
    try {
      show(picture, placementFigure(await post("plan", body, signal)));
    } catch (error) {
      if (wasAborted(error)) return;
      const missing = error.code === "model_not_downloaded";
      show(picture, notice(missing ? "plain" : "bad", inFormWords(error.message)));
    }
    picture.ariaBusy = "false";
  }

  function planSoon() {
    clearTimeout(timer);
    timer = setTimeout(plan, TYPING_MS);
  }

  function close() {
    clearTimeout(timer);
    planning?.abort();
  }

  element.addEventListener("toggle", plan);
  const changes = () => ({ ...numbers.changes(), ...experts.changes() });
  return { element, changes, planSoon, close };
}

function expertFields(saved) {
  const isCount = typeof saved === "number";
  const choice = select(EXPERTS, isCount ? "some" : (saved ?? "fitted"));
  const layers = numberInput({ min: 0, required: true, value: isCount ? saved : null });
  const layersField = field("How many layers", layers);
  const draw = () => (layersField.hidden = layers.disabled = choice.value !== "some");
  choice.addEventListener("change", draw);
  draw();

  function changes() {
    const value = { fitted: null, all: "all", some: numberOf(layers) }[choice.value];
    return value === saved ? {} : { cpu_moe_layers: value };
  }
  return { fields: [field(LABELS.cpu_moe_layers, choice), layersField], changes };
}
