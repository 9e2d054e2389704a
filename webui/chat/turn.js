// One turn on the page: the message, which can be edited, and its reply.

import { openSettings } from "../models/settings-dialog.js";
import { copyButton } from "../page/clipboard.js";
import { button, html, iconButton, notice, show } from "../page/dom.js";
import { plural } from "../page/format.js";
import { ReplyCard } from "../reply/reply-card.js";
import { isAdmin, statusOf } from "../server/state.js";
import { submitOnEnter } from "../views/composer.js";
import { thumbnail } from "./attachments.js";

const LONG_MESSAGE_LINES = 6;
const PEN = "M4 20l1-4L16 5l3 3L8 19zM14 7l3 3";
const [BACK, FORWARD] = ["M14 6l-6 6 6 6", "M10 6l6 6-6 6"];

export function overflowed(reply) {
  return reply.errorCode === "context_length_exceeded";
}

export class TurnView {
  #turn;
  #conversation;
  #actions;
  #message = html("div.message");
  #versions = html("span.tools");

  /** `actions` has `askAgain(turn, changes)`, `choose(turn)` and `moveToNewChat(turn)`. */
  constructor(turn, conversation, actions) {
    [this.#turn, this.#conversation, this.#actions] = [turn, conversation, actions];
    this.card = new ReplyCard(turn.model, turn.reply, () => this.#waysOn());
    const again = button("Regenerate", () => actions.askAgain(turn), { class: "quiet when-idle" });
    this.card.tools.append(again, this.#versions);
    this.element = html("div.turn", this.#message, this.card.element);
    this.#showMessage();
  }

  update() {
    const versions = this.#conversation.versionsOf(this.#turn);
    const index = versions.indexOf(this.#turn);
    const step = (label, path, other) =>
      iconButton(label, path, () => this.#actions.choose(other), {
        class: "icon when-idle",
        disabled: !other,
        "data-repeats": true,
      });
    show(
      this.#versions,
      versions.length > 1 && [
        step("Previous version", BACK, versions[index - 1]),
        html("span.muted", `${index + 1} of ${versions.length}`),
        step("Next version", FORWARD, versions[index + 1]),
      ],
    );
  }

  #showMessage() {
    const { text, images } = this.#turn;
    const edit = iconButton("Edit", PEN, () => this.#showEditor(), { class: "icon when-idle" });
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
    const input = html("textarea", { "aria-label": "Edited text" }, this.#turn.text);
    const cancel = () => this.#showMessage().focus();
    const onsubmit = (event) => {
      event.preventDefault();
      const hasContent = input.value.trim() || this.#turn.images.length;
      if (hasContent) this.#actions.askAgain(this.#turn, { text: input.value });
    };
    const onkeydown = (event) => {
      if (event.key !== "Escape") return;
      event.stopPropagation();
      cancel();
    };
    const buttons = [button("Cancel", cancel), html("button.primary.when-idle", "Send the edit")];
    const form = html(
      "form.editor.stack",
      { onsubmit, onkeydown },
      input,
      html("div.actions", buttons),
    );
    show(this.#message, form);
    submitOnEnter(input);
    input.focus();
  }

  #waysOn() {
    const turn = this.#turn;
    if (!overflowed(turn.reply)) return null;
    const size = statusOf(turn.model)?.info?.context_size;
    const context = `the model's context${size ? ` of ${plural(size, "token")}` : ""}`;
    const hasHistory = this.#conversation.historyOf(turn).length > 0;
    const trim = () => this.#actions.askAgain(turn, { trim: true });
    const cause = hasHistory
      ? `With this message, the conversation is longer than ${context}.`
      : `This message alone is longer than ${context}. Shorten it.`;
    return [
      notice("bad", cause),
      html(
        "div.actions",
        hasHistory && button("Leave out the oldest turns", trim, { class: "primary when-idle" }),
        isAdmin() && button("Raise the context size", () => openSettings(turn.model, "ctx_size")),
        hasHistory && button("Move it to a new chat", () => this.#actions.moveToNewChat(turn)),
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
