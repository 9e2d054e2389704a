// Asks for the API key when the server wants one.

import { onChange, refresh, state } from "../server/state.js";
import { button, field, html, iconButton, notice, openDialog, show } from "./dom.js";
import { remember } from "./storage.js";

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
  const lasting = html("input", { type: "checkbox" });
  const outcome = html("div");

  async function submit(event) {
    event.preventDefault();
    remember("key", key.value.trim(), { lasting: lasting.checked });
    await refresh({ recipes: true });
    if (!state.locked || !key.value) return dialog.close();
    remember("key", "");
    show(outcome, notice("bad", "The server does not accept this key."));
    key.select();
  }

  const form = html(
    "form.stack",
    { onsubmit: submit },
    field("Key", key, "The one given to the server as --api-key. Leave it empty to forget it."),
    html("label.check", lasting, "Remember it on this device"),
    outcome,
    html(
      "div.actions",
      button("Cancel", () => dialog.close()),
      html("button.primary", "Continue"),
    ),
  );
  const dialog = openDialog("API key", form);
  return dialog;
}
