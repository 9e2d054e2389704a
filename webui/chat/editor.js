// The form in which a message is edited. What it holds outlasts a reload, until it is closed.

import { button, html } from "../page/dom.js";
import { recallRecord, rememberRecord } from "../page/storage.js";
import { submitOnEnter } from "../views/composer.js";
import { Attachments } from "./attachments.js";
import { loadAttachments, storeAttachments } from "./saved.js";

const slotOf = (turn) => `edit.${turn.id}`;

export function isBeingEdited(turn) {
  return recallRecord(slotOf(turn)) !== null;
}

export function forgetEdit(turn) {
  if (!isBeingEdited(turn)) return;
  rememberRecord(slotOf(turn), null);
  storeAttachments(slotOf(turn), []).catch(() => {});
}

/** `send({ text, images })` takes the edit, and `close()` is called if it is given up. */
export function editor(turn, send, close) {
  const slot = slotOf(turn);
  const kept = recallRecord(slot) ?? { text: turn.text, hasOwnImages: false };
  const input = html("textarea", { "aria-label": "Edited text" }, kept.text);
  const keep = (changes) => rememberRecord(slot, Object.assign(kept, changes));
  const attachments = new Attachments((images) => {
    if (images === turn.images) return;
    // If the storage fails, the chat already says so, and a reload brings the turn's own back.
    storeAttachments(slot, images).then(
      () => isBeingEdited(turn) && keep({ hasOwnImages: true }),
      () => {},
    );
  });
  attachments.set(turn.images);
  if (kept.hasOwnImages) loadAttachments(slot).then((images) => attachments.set(images));
  input.addEventListener("input", () => keep({ text: input.value }));
  keep();

  function cancel() {
    forgetEdit(turn);
    close();
  }

  function onsubmit(event) {
    event.preventDefault();
    const { images } = attachments;
    if (images.length ? attachments.canBeRead() : input.value.trim()) {
      send({ text: input.value, images });
    }
  }

  function onkeydown(event) {
    if (event.key !== "Escape") return;
    event.stopPropagation();
    cancel();
  }

  const buttons = [
    attachments.button,
    button("Cancel", cancel),
    html("button.primary.when-idle", "Send the edit"),
  ];
  const form = html(
    "form.editor.stack",
    { onsubmit, onkeydown },
    attachments.element,
    input,
    html("div.actions", buttons),
  );
  attachments.listenTo(form);
  submitOnEnter(input);
  return { form, input };
}
