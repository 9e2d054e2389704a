// The models on this machine, the memory that they take, and the ways to add one.

import { addForm } from "../models/add-form.js";
import { budgetFigure } from "../models/budget.js";
import { DownloadRow, startDownload } from "../models/download.js";
import { ModelCard } from "../models/model-card.js";
import { button, html, notice, show, showChanged } from "../page/dom.js";
import { plural } from "../page/format.js";
import { failure } from "../page/words.js";
import { downloads, isAdmin, onChange, recipeOf, state, statusOf } from "../server/state.js";

export function modelsView() {
  const cards = new Map();
  const limit = html("p.muted");
  const budget = html("div");
  const broken = html("div.stack");
  const failed = html("div.stack");
  const list = html("div.stack");
  const hidden = html("div");
  const adding = addForm(reveal);
  // Sorted once a visit, so that no card moves away from under the pointer. New ones come first.
  let order = null;

  function cardOf(name) {
    if (!cards.has(name)) cards.set(name, new ModelCard(name));
    return cards.get(name);
  }

  function reveal(name) {
    const element = cards.get(name)?.element ?? failed;
    element.scrollIntoView({ block: "nearest" });
    element.focus({ preventScroll: true });
  }

  function draw() {
    if (!state.stats || view.hidden) return;
    const { key, max_loaded_models: most } = state.stats;
    showChanged(limit, [most, key], () =>
      isAdmin()
        ? `At most ${plural(most, "model")} loaded at once. To make room, the idle one that was ` +
          "used longest ago is unloaded, unless it is pinned."
        : `Your key, ${key.name}, can use these models. Only an admin key can manage them.`,
    );
    const figure = budgetFigure();
    showChanged(budget, figure?.textContent ?? null, () => figure);
    showChanged(broken, state.brokenRecipes, () =>
      state.brokenRecipes.map(({ message }) => notice("warn", html("b", "Skipped: "), message)),
    );
    const cardless = downloads().filter((each) => each.error && !recipeOf(each.model_name));
    showChanged(failed, [cardless, key], () => isAdmin() && cardless.map(failedDownload));
    drawCards();
    showChanged(hidden, state.hiddenModels, () => hiddenModels(state.hiddenModels, reveal));
    adding.hidden = !isAdmin();
  }

  function drawCards() {
    const recipes = state.recipes.filter((each) => isAdmin() || each.downloaded);
    const names = recipes.toSorted(nearestFirst).map((each) => each.model_name);
    const place = new Map(order?.map((name, index) => [name, index]));
    order = names.toSorted((a, b) => (place.get(a) ?? -1) - (place.get(b) ?? -1));
    showChanged(list, order, () => order.map((name) => cardOf(name).element));
    for (const [name, card] of cards) {
      if (recipeOf(name)) card.update();
      else cards.delete(name);
    }
  }

  const view = html(
    "section.stack",
    html("header.intro", html("div", html("h1", "Models"), limit)),
    budget,
    adding,
    failed,
    broken,
    list,
    hidden,
  );
  onChange(draw);
  view.addEventListener("shown", () => {
    order = null;
    draw();
  });
  return view;
}

/** A new model has no recipe until its files are whole, and so no card once it has failed. */
function failedDownload(download) {
  const row = new DownloadRow();
  row.update(download);
  const heading = html("h2", `${download.model_name} was not added`);
  return html("section.card.stack.model.not-added", heading, row.element);
}

function hiddenModels(names, reveal) {
  const outcome = html("div");
  const unhide = (model_name) =>
    startDownload({ model_name }).then(
      () => reveal(model_name),
      (error) => show(outcome, failure(error)),
    );
  const row = (name) =>
    html(
      "li",
      html("span", name),
      button("Show", () => unhide(name), { "aria-label": `Show ${name}` }),
    );
  const summary = html("summary", plural(names.length, "hidden model"));
  return (
    names.length > 0 && html("details.card", summary, html("ul.choices", names.map(row)), outcome)
  );
}

function nearestFirst(a, b) {
  const size = (recipe) => recipe.size ?? Number.MAX_VALUE;
  return nearness(b) - nearness(a) || size(a) - size(b);
}

function nearness(recipe) {
  const loaded = (statusOf(recipe.model_name)?.state ?? "unloaded") !== "unloaded";
  const isOwn = !["bundled", "discovered"].includes(recipe.origin);
  return 8 * Boolean(recipe.download) + 4 * loaded + 2 * recipe.downloaded + isOwn;
}
