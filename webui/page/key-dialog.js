// Asks for the API key when the server wants one.

import { get } from "../server/api.js";
import { onChange, refresh, state } from "../server/state.js";
import { button, field, html, iconButton, notice, openDialog, show } from "./dom.js";
import { isLasting, recall, remember } from "./storage.js";

const KEY = "M11.5 12.5a4.5 4.5 0 1 1-6.4 6.4 4.5 4.5 0 0 1 6.4-6.4zm0 0L20 4m-3.5 3.5 3 3";

export function mountKeyButton(place) {
  let dialog = null;
  let wasLocked = false;
  const ask = () => (dialog = dialog?.open ? dialog : askForKey());
  place.append(iconButton("Set the API key", KEY, ask));
  onChange(() => {
    if (state.locked && !wasLocked) ask();
    wasLocked = state.locked;
  });
}

function askForKey() {
  const key = html("input", { type: "password", autocomplete: "off", autofocus: true });
  const lasting = html("input", { type: "checkbox", checked: isLasting("key") });
  const outcome = html("div");

  async function submit(event) {
    event.preventDefault();
    const typed = key.value.trim() || recall("key");
    try {
      // The key that is remembered stays until a new one has been accepted.
      if (typed) await get("stats?recent=0", { key: typed });
    } catch (error) {
      const refused = error.status === 401 && "The server does not accept this key.";
      show(outcome, notice("bad", refused || error.message));
      return key.select();
    }
    if (dialog.open) await use(typed);
  }

  async function use(secret) {
    remember("key", secret, { lasting: lasting.checked });
    await refresh({ recipes: true });
    dialog.close();
  }

  const form = html(
    "form.stack",
    { onsubmit: submit },
    field("Key", key, recall("key") ? "Empty keeps the key in use." : "One of the server's keys."),
    html("label.check", lasting, "Remember it on this device"),
    outcome,
    html(
      "div.actions",
      Boolean(recall("key")) && button("Forget the key", () => use("")),
      button("Cancel", () => dialog.close()),
      html("button.primary", "Continue"),
    ),
  );
  const dialog = openDialog("API key", form);
  return dialog;
}
