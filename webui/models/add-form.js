// Adds a model: from a search, a checkpoint, a URL or a file in the server's folders.

import { field, html, notice, show } from "../page/dom.js";
import { remembered, enter } from "../page/storage.js";
import { failure } from "../page/words.js";
import { checkpointMeant } from "../server/api.js";
import { recipeOf, state } from "../server/state.js";
import { startDownload } from "./download.js";
import { HubBrowser } from "./hub.js";

const TYPING_MS = 700;
// A URL, or org/repo with or without a variant. The server reads the rest.
const ON_THE_HUB = /^(?:https?:\/\/\S+|(?:hf\.co\/)?\w[\w.-]*\/[\w.-]+(?<!\.gguf)(?::\S*)?)$/i;

/** `reveal(name)` brings a model's card into view. */
export function addForm(reveal) {
  const plain = { spellcheck: "false", autocomplete: "off" };
  const checkpoint = html("input.home", {
    ...plain,
    required: true,
    placeholder: "org/repo:Q4_K_M, a URL, or a file's name",
  });
  const name = html("input", { ...plain, placeholder: "The checkpoint's" });
  const submit = html("button.primary", "Add");
  const outcome = html("div");
  const hub = new HubBrowser(add);
  let typing = null;

  async function add(typed, mmproj) {
    const id = name.value.trim();
    const filled = [checkpoint, name].map((input) => [input, input.value]);
    submit.ariaDisabled = "true";
    try {
      const source = await checkpointMeant(typed);
      const taken = clash(source, id);
      if (taken) throw new Error(taken);
      const body = { model_name: id || source };
      if (id || mmproj) body.checkpoints = { main: source, ...(mmproj && { mmproj }) };
      const { model_name, is_new } = await startDownload(body);
      // The next one may have been typed meanwhile.
      for (const [input, value] of filled) if (input.value === value) enter(input, "");
      hub.clear();
      const isThere = !is_new && recipeOf(model_name)?.downloaded;
      show(
        outcome,
        isThere && notice("plain", `Nothing was added: this is ${model_name}, which is on disk.`),
      );
      reveal(model_name);
    } catch (error) {
      tell(failure(error, id ? {} : { model_name: "Checkpoint" }));
    }
    submit.ariaDisabled = null;
  }

  function tell(said) {
    show(outcome, said);
    said.scrollIntoView({ block: "nearest" });
  }

  checkpoint.addEventListener("input", () => {
    clearTimeout(typing);
    const typed = checkpoint.value.trim();
    if (ON_THE_HUB.test(typed)) typing = setTimeout(() => hub.showRepository(typed), TYPING_MS);
  });
  const onsubmit = (event) => {
    event.preventDefault();
    clearTimeout(typing);
    add(checkpoint.value.trim());
  };
  const fields = [
    field("Hugging Face checkpoint", remembered("add.checkpoint", checkpoint)),
    field("Name", remembered("add.name", name)),
  ];
  return html(
    "section.card.stack.add-model",
    html("h2", "Add a model"),
    html("div.ways", hub.form, html("form.row", { onsubmit }, fields, submit)),
    outcome,
    hub.found,
  );
}

function clash(source, id) {
  const same = (a) => (b) => a.toLowerCase() === b.toLowerCase();
  if (id) {
    const named = state.recipes.find((each) => [each.model_name, ...each.aliases].some(same(id)));
    return named && `The name ${id} is taken, by ${named.checkpoints.main}. Choose another.`;
  }
  const twin = state.recipes.find((each) => same(source)(each.checkpoints.main));
  return (
    twin && `${twin.model_name} already has this checkpoint. For a second recipe, give a name.`
  );
}
