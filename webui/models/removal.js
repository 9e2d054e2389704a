// Removes a model, after saying what would be deleted.

import { confirmThen } from "../page/confirm.js";
import { html, notice } from "../page/dom.js";
import { bytes } from "../page/format.js";
import { post } from "../server/api.js";
import { refresh } from "../server/state.js";

export async function askToRemove(name) {
  const { deleted, kept, size } = await post("delete", { model_name: name, dry_run: true });
  const paths = html(
    "ul.paths",
    deleted.map((path) => html("li.checkpoint", path)),
  );
  const content = [
    deleted.length
      ? html("div", `This deletes ${bytes(size)}:`, paths)
      : html("p", "No file is deleted."),
    kept.map((sentence) => notice("plain", sentence)),
  ];
  confirmThen(`Remove ${name}?`, content, "Remove", async () => {
    await post("delete", { model_name: name });
    await refresh({ recipes: true });
  });
}
