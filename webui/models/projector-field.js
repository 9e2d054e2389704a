// The projector with which a model reads images.

import { field, html, show } from "../page/dom.js";
import { LABELS } from "../page/words.js";
import { listCheckpoints } from "../server/api.js";
import { fold } from "./fields.js";

const HINT =
  "The mmproj GGUF that was published for this model: one on disk, or org/repo:file.gguf, which " +
  "saving downloads.";

export function projectorField(recipe) {
  const saved = recipe.checkpoints.mmproj ?? "";
  const onDisk = html("datalist", { id: "projectors" });
  const input = html("input", {
    name: "mmproj",
    value: saved,
    list: onDisk.id,
    spellcheck: "false",
    autocomplete: "off",
    placeholder: recipe.reads_images ? "The one beside the model" : "None",
  });
  const option = ({ checkpoint, file }) => html("option", { value: checkpoint }, file);
  // The list only saves typing.
  listCheckpoints().then(
    (files) => show(onDisk, files.filter(({ kind }) => kind === "projector").map(option)),
    () => {},
  );
  return {
    element: fold("Images", field(LABELS.mmproj, input, HINT), onDisk),
    changes: () => (input.value.trim() === saved ? {} : { mmproj: input.value.trim() || null }),
  };
}
