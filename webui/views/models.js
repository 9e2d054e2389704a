// The recipes, and a form that adds one.

import { download } from "../models/download.js";
import { ModelCard } from "../models/model-card.js";
import { field, html, notice, showChanged } from "../page/dom.js";
import { plural } from "../page/format.js";
import { onChange, refresh, state, statusOf } from "../server/state.js";

export function modelsView() {
  const cards = new Map();
  const limit = html("p.muted");
  const broken = html("div.stack");
  const list = html("div.stack");
  let visits = 0;

  function cardOf({ model_name }) {
    if (!cards.has(model_name)) cards.set(model_name, new ModelCard(model_name));
    return cards.get(model_name);
  }

  function draw() {
    if (!state.stats) return;
    const most = state.stats.max_loaded_models;
    showChanged(limit, most, () => [
      `At most ${plural(most, "model")} loaded at once. `,
      "Loading one more unloads the idle one that was used longest ago.",
    ]);
    showChanged(broken, state.brokenRecipes, () =>
      state.brokenRecipes.map(({ message }) => notice("warn", html("b", "Skipped: "), message)),
    );
    // Sorted once a visit, so that a card does not move away from under the pointer.
    showChanged(list, [visits, state.recipes.map((each) => each.model_name)], () =>
      state.recipes.toSorted(nearestFirst).map((each) => cardOf(each).element),
    );
    for (const card of cards.values()) card.update();
  }

  const view = html(
    "section.stack",
    html("header.intro", html("div", html("h1", "Models"), limit)),
    broken,
    list,
    addForm(),
  );
  onChange(draw);
  view.addEventListener("shown", () => {
    visits++;
    draw();
    refresh({ recipes: true });
  });
  return view;
}

function nearestFirst(a, b) {
  const size = (recipe) => recipe.size ?? Number.MAX_VALUE;
  return nearness(b) - nearness(a) || size(a) - size(b);
}

function nearness(recipe) {
  const loaded = (statusOf(recipe.model_name)?.state ?? "unloaded") !== "unloaded";
  return 2 * loaded + recipe.downloaded;
}

function addForm() {
  const plain = { spellcheck: "false", autocomplete: "off" };
  const checkpoint = html("input", { ...plain, required: true, placeholder: "org/repo:Q4_K_M" });
  const name = html("input", { ...plain, placeholder: "The checkpoint's" });
  const submit = html("button.primary", "Add");
  const progress = html("div");

  async function add(event) {
    event.preventDefault();
    const [source, id] = [checkpoint.value.trim(), name.value.trim()];
    submit.disabled = true;
    const body = id ? { model_name: id, checkpoint: source } : { model_name: source };
    if (await download(progress, body)) {
      form.reset();
      progress.append(notice("good", `Added ${id || source}.`));
    }
    submit.disabled = false;
  }

  const form = html(
    "form.card.stack.add-model",
    { onsubmit: add },
    html("h2", "Add a model"),
    html("div.row", field("Hugging Face checkpoint", checkpoint), field("Name", name), submit),
    progress,
  );
  return form;
}
