// The model that Chat, Compare and Charts work with, and word of trouble with it or the server.

import { MODES, modeOf } from "../models/modes.js";
import { openSettings } from "../models/settings-dialog.js";
import { inFormWords } from "./words.js";
import {
  chooseModel,
  isAdmin,
  onChange,
  recipeOf,
  state,
  stateOf,
  statusOf,
  usableModels,
} from "../server/state.js";
import { button, html, notice, showChanged } from "./dom.js";

export function mountModelBar(place) {
  const light = html("span.light", { role: "img" });
  const picker = html("select", { "aria-label": "Model" });
  picker.addEventListener("change", () => chooseModel(picker.value));
  const mode = button("", () => openSettings(state.model));
  mode.classList.add("mode");

  onChange(() => {
    const names = usableModels();
    showChanged(picker, names, () => names.map((name) => html("option", { value: name }, name)));
    if (picker.value !== state.model) picker.value = state.model;
    const status = statusOf(state.model);
    light.dataset.state = light.title = light.ariaLabel = stateOf(state.model);
    const config = status?.speculative_config ?? recipeOf(state.model)?.speculative_config;
    showChanged(mode, config ?? null, () => config && MODES[modeOf(config)].label);
    mode.hidden = !config;
    mode.disabled = !isAdmin();
    mode.title = isAdmin() ? "Settings of this model" : "Only an admin key can change this";
    place.hidden = !names.length;
  });
  place.hidden = true;
  place.append(light, picker, mode);
}

export function mountBanner(place) {
  onChange(() => {
    const said = trouble();
    showChanged(place, said, () => said.map((sentence) => notice("warn", sentence)));
  });
}

function trouble() {
  if (state.problem) return [state.problem];
  if (state.stats?.phase === "starting") return ["The server is fetching and loading its models."];
  if (state.stats?.phase === "draining") return ["The server is shutting down."];
  if (state.stats && !state.model) {
    const advice = isAdmin() ? "Get one under Models." : "An admin key can download one.";
    return [`No chat model is on disk. ${advice}`];
  }
  const status = statusOf(state.model);
  if (!status?.reason) return [];
  return [`${status.model_name} (${status.state}): ${inFormWords(status.reason)}`];
}
