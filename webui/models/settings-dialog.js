// A model's speculation settings.

import { button, field, html, notice, openDialog, show } from "../page/dom.js";
import { get, post } from "../server/api.js";
import { recipeOf, refresh, statusOf } from "../server/state.js";
import { advancedFields } from "./advanced-fields.js";
import { DraftPicker } from "./draft-picker.js";
import { MODES, changesFor, modeOf } from "./modes.js";

export async function openSettings(name) {
  // The file may have been edited since the last listing.
  const recipe = await get(`recipes/${encodeURIComponent(name)}`).catch(() => recipeOf(name));
  if (!document.querySelector("dialog[open]")) new SettingsDialog(recipe);
}

class SettingsDialog {
  #name;
  #config;
  #mode = html(
    "select",
    Object.entries(MODES).map(([value, { label }]) => html("option", { value }, label)),
  );
  #about = html("span");
  #draftPlace = html("div");
  #draft = null;
  #advanced;
  #outcome = html("div", { role: "status" });
  #saving = false;
  #dialog;

  constructor({ model_name, speculative_config, origin }) {
    this.#name = model_name;
    this.#config = speculative_config;
    this.#advanced = advancedFields(speculative_config);
    this.#mode.value = modeOf(speculative_config);
    this.#mode.addEventListener("change", () => this.#showMode());
    const form = html(
      "form.stack",
      { onsubmit: (event) => this.#submit(event) },
      field("Speculative mode", this.#mode, this.#about),
      this.#draftPlace,
      this.#advanced.element,
      origin !== "user" && html("small", "Saving makes your own copy of this recipe."),
      this.#outcome,
      html(
        "div.actions",
        button("Close", () => this.#dialog.close()),
        html("button.primary", this.#loaded ? "Save and reload" : "Save"),
      ),
    );
    this.#showMode();
    this.#dialog = openDialog(`Settings of ${model_name}`, form);
    this.#dialog.addEventListener("close", () => this.#draft?.close());
  }

  get #loaded() {
    return statusOf(this.#name)?.state === "ready";
  }

  #showMode() {
    const mode = this.#mode.value;
    if (mode === "draft" && !this.#draft) {
      this.#draft = new DraftPicker(this.#name, this.#config.draft_model);
      show(this.#draftPlace, this.#draft.element);
    }
    this.#draftPlace.hidden = mode !== "draft";
    this.#about.textContent = MODES[mode].about;
    this.#advanced.setMode(mode);
    show(this.#outcome);
  }

  async #submit(event) {
    event.preventDefault();
    if (this.#saving) return;
    this.#saving = true;
    try {
      await this.#save();
    } catch (error) {
      await refresh();
      const kept = this.#loaded ? " The old settings go on serving." : "";
      show(this.#outcome, notice("bad", html("b", `Nothing was saved.${kept} `), error.message));
      // Closed during a long reload, it is the only place that tells of the failure.
      if (!this.#dialog.open) {
        document.body.append(this.#dialog);
        this.#dialog.showModal();
      }
    } finally {
      this.#saving = false;
    }
  }

  async #save() {
    const mode = this.#mode.value;
    const values = { ...this.#advanced.values(), draft_model: this.#draft?.value };
    const isNewDraft = mode === "draft" && values.draft_model !== this.#config.draft_model;
    if (isNewDraft && !(await this.#draft.check())) {
      show(this.#outcome, notice("bad", "Nothing was saved: the draft must pass its check first."));
      return;
    }
    show(this.#outcome, notice("plain", this.#loaded ? "Reloading the model…" : "Saving…"));
    const speculative_config = changesFor(this.#config, mode, values);
    await post("recipes", { model_name: this.#name, speculative_config });
    await refresh({ recipes: true });
    this.#dialog.close();
  }
}
