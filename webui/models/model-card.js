// One recipe: its state, what its load settled on, and what can be done with it.

import { button, html, notice, show, showChanged } from "../page/dom.js";
import { bytes, count, plural } from "../page/format.js";
import { failure, inFormWords } from "../page/words.js";
import { post } from "../server/api.js";
import {
  chooseModel,
  downloads,
  isAdmin,
  recipeOf,
  refresh,
  stateOf,
  statusOf,
} from "../server/state.js";
import { DownloadRow, startDownload } from "./download.js";
import { MODES, modeOf } from "./modes.js";
import { placementFigure } from "./placement.js";
import { askToRemove } from "./removal.js";
import { openSettings } from "./settings-dialog.js";

const ORIGINS = {
  bundled: "Bundled",
  user: "Yours",
  folder: "From a folder",
  argument: "From a file",
};
const SOURCES = {
  foredraft: "Foredraft's models folder",
  "models-dir": "the models folder",
  preset: "the presets",
  huggingface: "the Hugging Face cache",
  "llama.cpp": "llama.cpp's cache",
  lmstudio: "LM Studio",
  ollama: "Ollama",
  upload: "the uploaded files",
};
const TASKS = { embed: "Embeddings", rerank: "Reranking" };

/** Its buttons last as long as the card, so that polling never takes the focus from them. */
export class ModelCard {
  #name;
  #title = html("div.model-title");
  #details = html("div.stack");
  #work = html("div");
  #download = new DownloadRow();
  #main = button("", () => this.#act(), { class: "home" });
  #pin = button("Pin", () => this.#switchPin(), {
    title: "A pinned model is never unloaded to make room.",
  });
  #chat = button("Chat", () => this.#openChat());
  #settings = button("Settings", () => openSettings(this.#name));
  #remove = button("", () => this.#askToRemove());
  #action = null;
  #pending = null;

  constructor(name) {
    this.#name = name;
    const actions = html(
      "div.actions",
      this.#chat,
      this.#pin,
      this.#settings,
      this.#remove,
      this.#main,
    );
    const head = html("header", this.#title, actions);
    this.element = html(
      "article.card.model",
      { "aria-label": name, tabindex: -1 },
      head,
      this.#details,
      this.#download.element,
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
    const download = downloads().find((each) => each.model_name === this.#name) ?? recipe.download;
    const isComing = download?.status === "downloading";
    this.#download.update(download);
    this.#action = this.#pending ?? (atRest ? (recipe.downloaded ? "Load" : "Download") : "Unload");
    showChanged(this.#main, this.#action, () => this.#action);
    this.#main.ariaDisabled = String(this.#pending !== null);
    this.#main.classList.toggle("primary", this.#action === "Load");
    // No download brings back a file of the user's own.
    const isGone = !recipe.downloaded && recipe.missing.length > 0;
    this.#main.hidden = !isAdmin() || (atRest && (isGone || isComing));
    this.#settings.hidden = !isAdmin() || (atRest && isComing);
    this.#pin.hidden = !isAdmin() || !recipe.downloaded;
    showChanged(this.#pin, recipe.pinned, () => (recipe.pinned ? "Unpin" : "Pin"));
    showChanged(this.#remove, recipe.origin, () => (recipe.source ? "Hide" : "Remove"));
    this.#chat.hidden = state !== "ready" || recipe.recipe_options.task !== "generate";
    this.#remove.hidden =
      !isAdmin() || (recipe.origin === "bundled" && !recipe.downloaded) || (atRest && isComing);
    const presence = isComing ? "downloading" : presenceOf(recipe);
    const shown = stateOf(this.#name) === "unloaded" ? presence : stateOf(this.#name);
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
      if (action === "Download") await startDownload(body);
      else await post(action.toLowerCase(), body);
      await refresh();
    } catch (error) {
      await refresh({ recipes: true });
      // A failed load is already told as the model's state.
      if (statusOf(this.#name)?.reason !== error.message) show(this.#work, failure(error));
    }
    this.#pending = null;
    this.update();
  }

  async #switchPin() {
    show(this.#work);
    const body = { model_name: this.#name, pinned: !recipeOf(this.#name).pinned };
    await post("recipes", body).catch((error) => show(this.#work, failure(error)));
    await refresh({ recipes: true });
  }

  async #askToRemove() {
    show(this.#work);
    await askToRemove(this.#name).catch((error) => show(this.#work, failure(error)));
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
    recipe.pinned && "Pinned",
    recipe.source ? `Found in ${SOURCES[recipe.source] ?? recipe.source}` : ORIGINS[recipe.origin],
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
