// Adds a recipe, for a checkpoint on Hugging Face or a GGUF that is already on disk.

import { button, field, html, notice, show, showChanged } from "../page/dom.js";
import { bytes } from "../page/format.js";
import { listCheckpoints } from "../server/api.js";
import { state } from "../server/state.js";
import { download } from "./download.js";

/** `listFiles()` looks at the disk again. */
export function addForm() {
  const plain = { spellcheck: "false", autocomplete: "off" };
  const checkpoint = html("input", { ...plain, required: true, placeholder: "org/repo:Q4_K_M" });
  const name = html("input", { ...plain, placeholder: "The checkpoint's" });
  const offers = html("div.offers");
  const progress = html("div");
  const row = html(
    "div.row",
    field("Hugging Face checkpoint", checkpoint),
    field("Name", name),
    html("button.primary", "Add"),
  );
  const controls = html("fieldset.stack", row, offers);

  async function add(source) {
    const id = name.value.trim();
    const taken = clash(source, id);
    if (taken) return show(progress, notice("bad", taken));
    controls.disabled = true;
    const body = id ? { model_name: id, checkpoint: source } : { model_name: source };
    const done = await download(progress, body);
    controls.disabled = false;
    if (!done) return;
    element.reset();
    const { model_name, is_new } = done;
    const there = notice("plain", `Nothing was added: this is ${model_name}, which is on disk.`);
    show(progress, is_new ? notice("good", `Added ${model_name}.`) : there);
  }

  async function listFiles() {
    try {
      const data = await listCheckpoints();
      const unused = data.filter((file) => file.kind === "model" && !file.used_by.length);
      showChanged(
        offers,
        unused,
        () => unused.length > 0 && [html("h3", "On disk, with no recipe"), unused.map(offer)],
      );
    } catch (error) {
      const said = !state.problem && `The files on disk cannot be listed: ${error.message}`;
      showChanged(offers, said, () => said && notice("warn", said));
    }
  }

  function offer({ checkpoint, file, size }) {
    const act = button("Add", () => add(checkpoint), { "aria-label": `Add ${file}` });
    return html(
      "div",
      html("span", { title: checkpoint }, file, html("span.muted", ` ${bytes(size)}`)),
      act,
    );
  }

  const onsubmit = (event) => {
    event.preventDefault();
    add(checkpoint.value.trim());
  };
  const heading = html("h2", "Add a model");
  const element = html("form.card.stack.add-model", { onsubmit }, heading, controls, progress);
  return { element, listFiles };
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
