// A model's settings: speculation, sampling, and where it goes in memory.

import { button, field, html, notice, openDialog, select, show } from "../page/dom.js";
import { LABELS, inFormWords } from "../page/words.js";
import { checkpointMeant, get, post } from "../server/api.js";
import { recipeOf, refresh, statusOf } from "../server/state.js";
import { advancedFields } from "./advanced-fields.js";
import { DraftPicker } from "./draft-picker.js";
import { samplingFields } from "./fields.js";
import { memoryFields } from "./memory-fields.js";
import { MODES, changesFor, modeOf } from "./modes.js";
import { projectorField } from "./projector-field.js";

const SAVED_TO = {
  bundled: "Saving makes your own copy of this recipe.",
  folder: "Saving makes your own copy of this recipe.",
  discovered: "Saving makes a recipe for this model.",
  argument: "Saving changes the recipe that the server's command names.",
};
const NOT_TRIED = "The model is not downloaded, so these settings cannot be tried yet.";
const NO_ANSWER = "No answer came, so the settings may or may not be saved. Saving again is safe. ";
// The rest of speculative_config, like all of sampling, applies to a loaded model as it is.
const FIXED_AT_LOAD = ["spec_type", "draft_model"];

/** `key` names a field to start at. */
export async function openSettings(name, key) {
  // The file may have been edited since the last listing.
  const recipe = await get(`recipes/${encodeURIComponent(name)}`).catch(() => recipeOf(name));
  if (recipe && !document.querySelector("dialog[open]")) new SettingsDialog(recipe, key);
}

class SettingsDialog {
  #recipe;
  #mode;
  #about = html("span");
  #draftPlace = html("div");
  #draft = null;
  #advanced;
  #sampling;
  #memory;
  #projector;
  #outcome = html("div", { role: "status" });
  #submitButton = html("button.primary");
  #saving = false;
  #form;
  #dialog;

  constructor(recipe, key) {
    this.#recipe = recipe;
    const labels = Object.entries(MODES).map(([value, { label }]) => [value, label]);
    this.#mode = select(Object.fromEntries(labels), modeOf(recipe.speculative_config));
    this.#mode.addEventListener("change", () => this.#showMode());
    this.#advanced = advancedFields(recipe);
    this.#sampling = samplingFields(recipe);
    this.#projector = projectorField(recipe);
    this.#memory = memoryFields(recipe, () => (this.#isComplete() ? this.#request() : null));
    const generates = recipe.recipe_options.task === "generate";
    this.#form = html(
      "form.stack",
      {
        novalidate: true,
        onsubmit: (event) => this.#submit(event),
        onchange: () => this.#changed(),
      },
      generates && [
        field("Speculative mode", this.#mode, this.#about),
        this.#draftPlace,
        this.#advanced.element,
        this.#sampling.element,
        this.#projector.element,
      ],
      this.#memory.element,
      recipe.origin in SAVED_TO && html("small", SAVED_TO[recipe.origin]),
      overruled(recipe.set_by_command),
      !recipe.downloaded && html("small", NOT_TRIED),
      html(
        "div.stack.closing",
        this.#outcome,
        html(
          "div.actions",
          button("Close", () => this.#dialog.close()),
          this.#submitButton,
        ),
      ),
    );
    this.#form.addEventListener("input", () => this.#changed());
    this.#memory.element.open = Boolean(key) || !generates;
    this.#showMode();
    this.#changed();
    this.#dialog = openDialog(`Settings of ${recipe.model_name}`, this.#form);
    this.#form.elements[key]?.focus();
    this.#dialog.addEventListener("close", () => {
      this.#draft?.close();
      this.#memory.close();
    });
  }

  get #loaded() {
    return statusOf(this.#recipe.model_name)?.state === "ready";
  }

  #request() {
    const { model_name, speculative_config: config } = this.#recipe;
    const changes = this.#advanced.changes();
    const sections = {
      speculative_config: changesFor(config, this.#mode.value, changes, this.#draft?.value),
      sampling: this.#sampling.changes(),
      recipe_options: this.#memory.changes(),
      checkpoints: this.#projector.changes(),
    };
    const changed = Object.entries(sections).filter(([, keys]) => Object.keys(keys).length);
    return { model_name, ...Object.fromEntries(changed) };
  }

  #isComplete() {
    return (
      this.#form.matches(":valid") && (this.#mode.value !== "draft" || this.#draft.value !== "")
    );
  }

  #needsLoad() {
    const { speculative_config = {}, recipe_options, checkpoints } = this.#request();
    const saved = this.#recipe.speculative_config;
    const matters = ([key, value]) =>
      FIXED_AT_LOAD.includes(key) && JSON.stringify(value) !== JSON.stringify(saved[key]);
    return (
      Boolean(recipe_options ?? checkpoints) || Object.entries(speculative_config).some(matters)
    );
  }

  #changed() {
    const label = this.#loaded && this.#needsLoad() ? "Save and reload" : "Save";
    // Leaving a field for the button is a change too, and a new text node would lose the click.
    if (this.#submitButton.textContent !== label) this.#submitButton.textContent = label;
    this.#memory.planSoon();
  }

  #showMode() {
    const mode = this.#mode.value;
    if (mode === "draft" && !this.#draft) {
      const { model_name, speculative_config } = this.#recipe;
      this.#draft = new DraftPicker(model_name, speculative_config.draft_model);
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
      await refresh({ recipes: true });
      if (error.fault) this.#refuse(inFormWords(error.message));
      else show(this.#outcome, notice("warn", html("b", NO_ANSWER), error.message));
      // Closed during a long load, it is the only place that tells of the failure.
      if (!this.#dialog.open) {
        document.body.append(this.#dialog);
        this.#dialog.showModal();
      }
    } finally {
      this.#saving = false;
    }
  }

  #refuse(reason) {
    const kept = this.#loaded ? " The old settings go on serving." : "";
    show(this.#outcome, notice("bad", html("b", `Nothing was saved.${kept} `), reason));
  }

  async #save() {
    if (!this.#form.checkValidity()) {
      const input = this.#form.querySelector("input:invalid");
      input.focus();
      return this.#refuse(`“${input.labels[0].textContent}”: ${input.validationMessage}`);
    }
    const isNewDraft = this.#request().speculative_config?.draft_model !== undefined;
    if (this.#mode.value === "draft" && isNewDraft && !(await this.#draft.check())) {
      return this.#refuse("The draft model must pass its check first.");
    }
    const load = this.#loaded ? "Reloading the model…" : "Trying whether the model loads…";
    const isLong = this.#needsLoad() && this.#recipe.downloaded;
    show(this.#outcome, notice("plain", isLong ? load : "Saving…"));
    const request = this.#request();
    if (request.checkpoints?.mmproj) {
      request.checkpoints.mmproj = await checkpointMeant(request.checkpoints.mmproj);
    }
    await post("recipes", request);
    await refresh({ recipes: true });
    this.#dialog.close();
  }
}

/** `flags` has the flag of the server's command for each key that one sets. */
function overruled(flags) {
  const shown = Object.entries(flags).filter(([key]) => key.split(".").at(-1) in LABELS);
  const named = shown.map(([key, flag]) => `${inFormWords(key)} (${flag})`).join(", ");
  const said = `The server's command sets ${named}. A change to that lasts until the next start.`;
  return shown.length > 0 && notice("plain", said);
}
