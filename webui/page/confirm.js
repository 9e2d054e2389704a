// Asks before something is deleted.

import { button, html, notice, openDialog, show } from "./dom.js";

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
    yes.disabled = true;
    try {
      await act();
      dialog.close();
    } catch (error) {
      show(outcome, notice("bad", error.message));
    }
    yes.disabled = false;
  }
}
