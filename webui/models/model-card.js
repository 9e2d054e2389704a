// One recipe: its state, what its load settled on, and what can be done with it.

import { button, html, notice, show, showChanged } from "../page/dom.js";
import { bytes, count, plural } from "../page/format.js";
import { post } from "../server/api.js";
import { chooseModel, isAdmin, recipeOf, refresh, stateOf, statusOf } from "../server/state.js";
import { download } from "./download.js";
import { MODES, modeOf } from "./modes.js";
import { placementFigure } from "./placement.js";
import { askToRemove } from "./removal.js";
import { openSettings } from "./settings-dialog.js";
import { inFormWords } from "./words.js";

const ORIGINS = {
  bundled: "Bundled",
  user: "Yours",
  folder: "From a folder",
  argument: "From a file",
};
const TASKS = { embed: "Embeddings", rerank: "Reranking" };

/** Its buttons last as long as the card, so that polling never takes the focus from them. */
export class ModelCard {
  #name;
  #title = html("div.model-title");
  #details = html("div.stack");
  #work = html("div");
  #main = button("", () => this.#act());
  #chat = button("Chat", () => this.#openChat());
  #settings = button("Settings", () => openSettings(this.#name));
  #remove = button("Remove", () => this.#askToRemove());
  #action = null;
  #pending = null;

  constructor(name) {
    this.#name = name;
    const actions = html("div.actions", this.#chat, this.#settings, this.#remove, this.#main);
    const head = html("header", this.#title, actions);
    this.element = html(
      "article.card.model",
      { "aria-label": name },
      head,
      this.#details,
      this.#work,
    );
  }

  update() {
    const recipe = recipeOf(this.#name);
    if (!recipe) return;
    const {
      state = "unloaded",
      reason,
      info,
      restarts,
      speculative_config,
    } = statusOf(this.#name) ?? {};
    const atRest = state === "unloaded" || state === "failed";
    this.#action = this.#pending ?? (atRest ? (recipe.downloaded ? "Load" : "Download") : "Unload");
    showChanged(this.#main, this.#action, () => this.#action);
    this.#main.ariaDisabled = String(this.#pending !== null);
    this.#main.classList.toggle("primary", this.#action === "Load");
    // No download brings back a file of the user's own.
    this.#main.hidden = !isAdmin() || (atRest && !recipe.downloaded && recipe.missing.length > 0);
    this.#settings.hidden = !isAdmin();
    this.#chat.hidden = state !== "ready" || recipe.recipe_options.task !== "generate";
    this.#remove.hidden = !isAdmin() || (recipe.origin === "bundled" && !recipe.downloaded);
    const shown = stateOf(this.#name) === "unloaded" ? presenceOf(recipe) : stateOf(this.#name);
    const config = speculative_config ?? recipe.speculative_config;
    showChanged(this.#title, [recipe, shown, config], () => title(recipe, shown, config));
    showChanged(this.#details, [recipe, info, reason, restarts], () => [
      info && facts(info),
      info?.placement && placementFigure(info.placement, { withNotes: false }),
      reason && notice(state === "loading" ? "plain" : "bad", inFormWords(reason)),
      recipe.missing.map((path) => notice("bad", `${path} is gone.`)),
      restarts > 0 && notice("warn", `It has been restarted ${plural(restarts, "time")}.`),
      [...(info?.degraded ?? []), ...recipe.warnings].map((sentence) =>
        notice("warn", inFormWords(sentence)),
      ),
    ]);
  }

  async #act() {
    if (this.#pending) return;
    const action = this.#action;
    const body = { model_name: this.#name };
    this.#pending = `${action}ing…`;
    this.update();
    show(this.#work);
    try {
      if (action === "Download") await download(this.#work, body);
      else await post(action.toLowerCase(), body);
      await refresh();
    } catch (error) {
      await refresh({ recipes: true });
      // A failed load is already told as the model's state.
      if (statusOf(this.#name)?.reason !== error.message)
        show(this.#work, notice("bad", inFormWords(error.message)));
    }
    this.#pending = null;
    this.update();
  }

  async #askToRemove() {
    show(this.#work);
    await askToRemove(this.#name).catch((error) => show(this.#work, notice("bad", error.message)));
  }

  #openChat() {
    chooseModel(this.#name);
    location.hash = "#chat";
  }
}

function presenceOf({ downloaded, missing }) {
  if (downloaded) return "on disk";
  return missing.length ? "file missing" : "not downloaded";
}

function title(recipe, state, config) {
  const tags = [
    TASKS[recipe.recipe_options.task] ?? MODES[modeOf(config)].label,
    recipe.reads_images && "Reads images",
    ORIGINS[recipe.origin],
    recipe.size && bytes(1e9 * recipe.size),
    ...recipe.labels,
  ];
  const badge = html("span.state", html("span.light", { "data-state": state }), state);
  return [
    html("div.name", html("h2", recipe.model_name), badge),
    recipe.description ? html("p", recipe.description) : null,
    html("p.checkpoint", recipe.checkpoints.main),
    html(
      "ul.tags",
      tags.filter(Boolean).map((tag) => html("li", tag)),
    ),
  ];
}

function facts(info) {
  const kernels = info.kernels_reason ? `${info.kernels}: ${info.kernels_reason}` : info.kernels;
  const rows = {
    Drafters: info.drafters.join(" + ") || "none",
    Device: info.gpu_layers ? `${info.device}, ${plural(info.gpu_layers, "layer")}` : info.device,
    Kernels: kernels,
    Threads: count(info.threads),
    Context: plural(info.context_size, "token"),
    "Requests at once": count(info.parallel),
    ...(info.tool_format && { "Tool calls": info.tool_format }),
  };
  const row = ([name, value]) => html("div", html("dt", name), html("dd", value));
  return html("dl.facts", Object.entries(rows).map(row));
}
