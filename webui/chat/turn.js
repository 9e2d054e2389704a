// One turn on the page: the message, which can be edited, and its reply.

import { openSettings } from "../models/settings-dialog.js";
import { copyButton } from "../page/clipboard.js";
import { button, html, iconButton, notice, show, showChanged } from "../page/dom.js";
import { plural } from "../page/format.js";
import { OVERFLOW } from "../reply/overflow.js";
import { ReplyCard } from "../reply/reply-card.js";
import { isAdmin, statusOf } from "../server/state.js";
import { thumbnail } from "./attachments.js";
import { editor, isBeingEdited } from "./editor.js";

const LONG_MESSAGE_LINES = 6;
const PEN = "M4 20l1-4L16 5l3 3L8 19zM14 7l3 3";
const [BACK, FORWARD] = ["M14 6l-6 6 6 6", "M10 6l6 6-6 6"];
const TOO_LONG = {
  system: ["The system prompt alone is", "Shorten it under Options."],
  message: ["This message alone is", "Shorten it."],
  both: ["Together, the system prompt and this message are", "Shorten one of them."],
  history: ["With this message, the conversation is", ""],
};

export class TurnView {
  #turn;
  #conversation;
  #actions;
  #message = html("div.message");
  #note = html("div");
  #place = html("span.muted");
  #arrows = [this.#arrow("Previous version", BACK, -1), this.#arrow("Next version", FORWARD, 1)];
  #versions = html("span.tools", this.#arrows[0], this.#place, this.#arrows[1]);

  /** `actions` has `askAgain(turn, changes)`, `choose(turn)` and `moveToNewChat(turn)`. */
  constructor(turn, conversation, actions) {
    [this.#turn, this.#conversation, this.#actions] = [turn, conversation, actions];
    this.card = new ReplyCard(turn.model, turn.reply, () => this.#waysOn());
    const again = button("Regenerate", () => actions.askAgain(turn), { class: "quiet when-idle" });
    this.card.tools.append(again, this.#versions);
    this.element = html("div.turn.stack", this.#message, this.#note, this.card.element);
    if (isBeingEdited(turn)) this.#showEditor();
    else this.#showMessage();
  }

  update() {
    const versions = this.#conversation.versionsOf(this.#turn);
    const number = versions.indexOf(this.#turn) + 1;
    this.#versions.hidden = versions.length < 2;
    this.#place.textContent = `${number} of ${versions.length}`;
    this.#arrows[0].ariaDisabled = String(number === 1);
    this.#arrows[1].ariaDisabled = String(number === versions.length);
    const said = this.#unseen();
    showChanged(this.#note, said, () => said && notice("warn", said));
  }

  /** What stands on the screen, but does not reach the model. */
  #unseen() {
    const { reply, returned, model, unseenImages } = this.#turn;
    if (reply.ended && !reply.answered) {
      // One that went back to the message box is replaced by the next that is sent.
      const isReplaced = returned && this.#conversation.leaf === this.#turn.id;
      return !isReplaced && "This message got no answer, so it is left out of later requests.";
    }
    const images = plural(unseenImages, "image");
    return (
      unseenImages > 0 && `${model} cannot read images, so it did not see the ${images} above.`
    );
  }

  #arrow(label, path, step) {
    const go = () => {
      const versions = this.#conversation.versionsOf(this.#turn);
      const view = this.#actions.choose(versions[versions.indexOf(this.#turn) + step]);
      view.#arrows[step < 0 ? 0 : 1].focus();
    };
    return iconButton(label, path, go, { class: "icon when-idle", "data-repeats": true });
  }

  #showMessage() {
    const { text, images } = this.#turn;
    const edit = iconButton("Edit", PEN, () => this.#showEditor().focus(), {
      class: "icon when-idle",
    });
    const tools = html(
      "span.tools",
      copyButton("Copy what was asked", () => text),
      edit,
    );
    const pictures = images.length > 0 && html("div.images", images.map(thumbnail));
    show(this.#message, tools, html("div.asked", pictures, folded(text)));
    return edit;
  }

  #showEditor() {
    const { form, input } = editor(
      this.#turn,
      (changes) => this.#actions.askAgain(this.#turn, changes),
      () => this.#showMessage().focus(),
    );
    show(this.#message, form);
    return input;
  }

  #waysOn() {
    const turn = this.#turn;
    if (turn.reply.errorCode !== OVERFLOW) return null;
    const size = statusOf(turn.model)?.info?.context_size;
    const context = `the model's context${size ? ` of ${plural(size, "token")}` : ""}`;
    const [subject, advice] = TOO_LONG[turn.reply.tooLong] ?? ["The prompt is", ""];
    const canTrim = turn.reply.tooLong === "history";
    const trim = () => this.#actions.askAgain(turn, { trim: true });
    return [
      notice("bad", `${subject} longer than ${context}. ${advice}`),
      html(
        "div.actions",
        canTrim && button("Leave out the oldest turns", trim, { class: "primary when-idle" }),
        isAdmin() && button("Raise the context size", () => openSettings(turn.model, "ctx_size")),
        canTrim && button("Move it to a new chat", () => this.#actions.moveToNewChat(turn)),
      ),
    ];
  }
}

function folded(text) {
  const lines = text.trim().split("\n");
  if (lines.length <= LONG_MESSAGE_LINES) return text;
  const more = html("span.muted", ` (${lines.length - 1} more lines)`);
  return html("details", html("summary", lines[0], more), lines.slice(1).join("\n"));
}
