// Removes a model, after saying what would be deleted.

import { confirmThen } from "../page/confirm.js";
import { html, notice } from "../page/dom.js";
import { bytes } from "../page/format.js";
import { post } from "../server/api.js";
import { refresh } from "../server/state.js";

export async function askToRemove(name) {
  const plan = await post("delete", { model_name: name, dry_run: true });
  const paths = html(
    "ul.paths",
    plan.deleted.map((path) => html("li.checkpoint", path)),
  );
  const content = [
    plan.deleted.length
      ? html("div", `This deletes ${bytes(plan.size)}:`, paths)
      : html("p", "No file is deleted."),
    plan.kept.map((sentence) => notice("plain", sentence)),
  ];
  const action = plan.hidden && !plan.deleted.length ? "Hide" : "Remove";
  confirmThen(`${action} ${name}?`, content, action, async () => {
    await post("delete", { model_name: name });
    await refresh({ recipes: true });
  });
}
