// The recipes, and a form that adds one.

import { addForm } from "../models/add-form.js";
import { ModelCard } from "../models/model-card.js";
import { html, notice, showChanged } from "../page/dom.js";
import { plural } from "../page/format.js";
import { onChange, recipeOf, refresh, state, statusOf } from "../server/state.js";

export function modelsView() {
  const cards = new Map();
  const limit = html("p.muted");
  const broken = html("div.stack");
  const list = html("div.stack");
  const adding = addForm();
  let visits = 0;
  let listed = null;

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
    for (const [name, card] of cards) {
      if (recipeOf(name)) card.update();
      else cards.delete(name);
    }
    if (!view.hidden && listed !== state.recipes) adding.listFiles();
    listed = state.recipes;
  }

  const view = html(
    "section.stack",
    html("header.intro", html("div", html("h1", "Models"), limit)),
    broken,
    list,
    adding.element,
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
  return 4 * loaded + 2 * recipe.downloaded + (recipe.origin !== "bundled");
}
