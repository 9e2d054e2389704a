// Asks before something is deleted.

import { button, html, openDialog, show } from "./dom.js";
import { failure } from "./words.js";

/** `act` runs on a yes. If it throws, the dialog stays and says why. */
export function confirmThen(title, content, action, act) {
  const outcome = html("div");
  const yes = button(action, run, { class: "danger" });
  const no = button("Cancel", () => dialog.close(), { autofocus: true });
  const dialog = openDialog(
    title,
    html("div.stack", content, outcome, html("div.actions", no, yes)),
  );

  async function run() {
    yes.ariaDisabled = "true";
    try {
      await act();
      dialog.close();
    } catch (error) {
      show(outcome, failure(error));
    }
    yes.ariaDisabled = null;
  }
}
