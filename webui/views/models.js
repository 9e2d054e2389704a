// The recipes, and a form that adds one.

import { addForm } from "../models/add-form.js";
import { ModelCard } from "../models/model-card.js";
import { html, notice, showChanged } from "../page/dom.js";
import { plural } from "../page/format.js";
import { isAdmin, onChange, recipeOf, refresh, state, statusOf } from "../server/state.js";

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
    const { key, max_loaded_models: most } = state.stats;
    const recipes = state.recipes.filter((each) => isAdmin() || each.downloaded);
    showChanged(limit, [most, key], () => [
      `At most ${plural(most, "model")} loaded at once. `,
      isAdmin()
        ? "Loading one more unloads the idle one that was used longest ago."
        : `Your key, ${key.name}, can use these models. Only an admin key can manage them.`,
    ]);
    showChanged(broken, state.brokenRecipes, () =>
      state.brokenRecipes.map(({ message }) => notice("warn", html("b", "Skipped: "), message)),
    );
    // Sorted once a visit, so that a card does not move away from under the pointer.
    showChanged(list, [visits, recipes.map((each) => each.model_name)], () =>
      recipes.toSorted(nearestFirst).map((each) => cardOf(each).element),
    );
    for (const [name, card] of cards) {
      if (recipeOf(name)) card.update();
      else cards.delete(name);
    }
    adding.element.hidden = !isAdmin();
    if (isAdmin() && !view.hidden && listed !== state.recipes) adding.listFiles();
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
