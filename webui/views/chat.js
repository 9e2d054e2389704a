// A conversation, with each reply's tokens and figures.

import { Attachments } from "../chat/attachments.js";
import { forgetEdit } from "../chat/editor.js";
import { follower } from "../chat/following.js";
import { Keeper } from "../chat/keeper.js";
import { chatOptions } from "../chat/options.js";
import { openSavedList } from "../chat/saved-list.js";
import { TurnView } from "../chat/turn.js";
import { welcome } from "../chat/welcome.js";
import { button, html, notice, show, showChanged } from "../page/dom.js";
import { plural } from "../page/format.js";
import { enter } from "../page/storage.js";
import { onChange, readsImages, state } from "../server/state.js";
import { composer } from "./composer.js";

export function chatView() {
  return new Chat().element;
}

class Chat {
  #log = html("div.conversation");
  #caution = html("div");
  #options = chatOptions();
  #attachments = new Attachments((images) => this.#keeper.keepImages(images));
  #views = new Map();
  #box;
  #keeper;
  #follower;

  constructor() {
    const quiet = { class: "quiet" };
    this.#box = composer({
      label: "Message",
      action: "Send",
      rows: 1,
      above: this.#attachments.element,
      hasMore: () => this.#attachments.images.length > 0,
      tools: [
        this.#attachments.button,
        this.#options.element,
        button("Chats", () => this.#showSaved(), quiet),
        button("New chat", () => this.#open(null), quiet),
      ],
      send: (text, signal) => this.#send(text, signal),
    });
    this.#keeper = new Keeper(this.#box.input, this.#attachments, this.#options);
    const dock = html("div.dock.stack", this.#keeper.warning, this.#caution, this.#box.form);
    this.element = html("section.chat", html("h1.unseen", "Chat"), this.#log, dock);
    this.#follower = follower(this.element, dock);
    this.#attachments.listenTo(this.element);
    onChange(() => this.#drawCaution());
    this.#keeper.reopen().then(() => this.#drawToEnd());
  }

  get #conversation() {
    return this.#keeper.conversation;
  }

  async #open(id) {
    if (id === this.#conversation.id) return;
    this.#box.stop();
    await this.#keeper.open(id);
    this.#drawToEnd();
  }

  #showSaved() {
    const remove = async (id) => {
      await this.#keeper.delete(id);
      if (id === this.#conversation.id) await this.#open(null);
    };
    openSavedList({ currentId: this.#conversation.id, open: (id) => this.#open(id), remove });
  }

  #fillBox(text, images) {
    enter(this.#box.input, text);
    this.#attachments.set(images);
  }

  async #send(text, signal) {
    const { images } = this.#attachments;
    if (images.length && !this.#attachments.canBeRead()) return;
    this.#fillBox("", []);
    const conversation = this.#conversation;
    const last = conversation.path().at(-1);
    if (last?.returned) conversation.remove(last);
    const leftOut = conversation.leftOutAfter(conversation.leaf);
    // Whoever has once left turns out need not be asked at every message.
    const question = { parent: conversation.leaf, text, images, leftOut, trim: leftOut > 0 };
    this.#giveBack(await this.#ask(question, signal));
  }

  /** The message of a turn that got no answer comes back, to be changed or sent again. */
  #giveBack(turn) {
    const boxIsFree = !this.#box.input.value && !this.#attachments.images.length;
    if (turn.reply.answered || !boxIsFree || this.#conversation.leaf !== turn.id) return;
    turn.returned = true;
    this.#fillBox(turn.text, turn.images);
    this.#keeper.store(this.#conversation);
    this.#drawToEnd();
  }

  #takeBack(turn) {
    if (turn.returned && this.#box.input.value === turn.text) this.#fillBox("", []);
  }

  /** The answer becomes another version of `turn`. One that was never answered is replaced. */
  askAgain(turn, changes = {}) {
    this.#box.run(async (signal) => {
      const conversation = this.#conversation;
      this.#takeBack(turn);
      this.#views.delete(turn);
      forgetEdit(turn);
      // A shorter message may leave room for turns that this one pushed out.
      const leftOut = "text" in changes ? conversation.leftOutAfter(turn.parent) : turn.leftOut;
      const question = { ...turn, leftOut, trim: turn.leftOut > 0, ...changes };
      if (!turn.reply.answered && conversation.leaf === turn.id) conversation.remove(turn);
      const asked = await this.#ask(question, signal);
      if (turn.returned) this.#giveBack(asked);
    });
  }

  choose(turn) {
    this.#conversation.choose(turn);
    this.#keeper.store(this.#conversation);
    this.#draw();
    return this.#views.get(turn);
  }

  async moveToNewChat(turn) {
    const options = this.#options.values();
    this.#takeBack(turn);
    await this.#open(null);
    const typed = this.#options.values();
    this.#options.restore((name) => typed[name] || options[name]);
    const text = [this.#box.input.value, turn.text].filter(Boolean).join("\n\n");
    this.#fillBox(text, [...this.#attachments.images, ...turn.images]);
    this.#box.input.focus();
  }

  /** With `trim`, the older half of the history is left out for as long as it does not fit. */
  async #ask({ trim, ...question }, signal) {
    const conversation = this.#conversation;
    const turn = conversation.add({ ...question, model: state.model });
    turn.unseenImages = readsImages(turn.model) ? 0 : conversation.imagesBefore(turn);
    conversation.options = this.#options.values();
    this.#keeper.store(conversation);
    this.#drawToEnd();
    const request = this.#options.request(turn.model, conversation.messagesFor(turn));
    await this.#views.get(turn).card.run(request, signal, () => {
      this.#follower.keepUp();
      if (turn.reply.ended) this.#keeper.store(conversation);
      else this.#keeper.storeSoon(conversation);
    });
    if (!turn.reply.answered) this.#draw();
    if (!trim || turn.reply.tooLong !== "history" || signal.aborted) return turn;
    const sent = conversation.path(turn.parent).length - turn.leftOut;
    conversation.remove(turn);
    return this.#ask({ ...question, trim, leftOut: turn.leftOut + Math.ceil(sent / 2) }, signal);
  }

  #drawToEnd() {
    this.#draw();
    this.#follower.toEnd();
  }

  #draw() {
    const conversation = this.#conversation;
    const turns = conversation.path();
    const viewOf = (turn) => this.#views.get(turn) ?? new TurnView(turn, conversation, this);
    this.#views = new Map(turns.map((turn) => [turn, viewOf(turn)]));
    const leftOut = conversation.leftOutAfter(conversation.leaf);
    const elements = [...this.#views.values()].map((view, index) => {
      view.update();
      view.element.classList.toggle("left-out", index < leftOut);
      return view.element;
    });
    if (leftOut) elements.splice(leftOut, 0, this.#leftOutNote(leftOut));
    show(this.#log, turns.length ? elements : welcome((prompt) => this.#tryExample(prompt)));
    this.#drawCaution();
  }

  #drawCaution() {
    const { leaf } = this.#conversation;
    const next = { parent: leaf, leftOut: this.#conversation.leftOutAfter(leaf) };
    const images =
      state.model && !readsImages(state.model) && this.#conversation.imagesBefore(next);
    const said =
      images > 0 && `${state.model} will not see this chat's ${plural(images, "image")}.`;
    showChanged(this.#caution, said, () => said && notice("warn", said));
  }

  #leftOutNote(leftOut) {
    const restore = () => {
      const turns = this.#conversation.path();
      turns.findLast((turn) => turn.reply.answered).leftOut = 0;
      this.choose(turns.at(-1));
    };
    const said = `The model no longer sees the ${plural(leftOut, "turn")} above. `;
    return html(
      "p.cut.muted",
      said,
      button("Send them again", restore, { class: "quiet when-idle" }),
    );
  }

  #tryExample(prompt) {
    const question = { parent: null, text: prompt, images: [], leftOut: 0 };
    const unsent = [this.#box.input.value, this.#attachments.images];
    this.#box.run((signal) => {
      // What was typed moves with the chat, from the new one's place to its own.
      this.#fillBox("", []);
      const asking = this.#ask(question, signal);
      this.#fillBox(...unsent);
      return asking;
    });
    this.#box.input.focus({ preventScroll: true });
  }
}
