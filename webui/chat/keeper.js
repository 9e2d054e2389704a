// Keeps the open conversation and what is not sent yet, so that a reload brings both back.

import { html, notice, show } from "../page/dom.js";
import { enter, recall, recallRecord, remember, rememberRecord } from "../page/storage.js";
import { Conversation } from "./conversation.js";
import { forgetEdit } from "./editor.js";
import * as saved from "./saved.js";

const STORE_EVERY_MS = 1000;
// Unsent text is kept under its conversation's id, or under this before the first turn.
const NEW = "new";

export class Keeper {
  conversation = new Conversation();
  warning = html("div");
  #input;
  #attachments;
  #options;
  #timers = new Map();
  #deleted = new Set();
  #loaded = false;

  constructor(input, attachments, options) {
    [this.#input, this.#attachments, this.#options] = [input, attachments, options];
    options.element.addEventListener("input", () => this.#keepOptions());
    input.addEventListener("input", () => remember(`unsent.${this.#slot}`, input.value));
    document.addEventListener("visibilitychange", () => this.#flush());
  }

  get #slot() {
    return this.conversation.turns.length ? this.conversation.id : NEW;
  }

  /** Without an id, or with one that is no longer saved, it starts a new conversation. */
  async open(id) {
    this.#flush();
    const stored = id && (await this.#guarded(saved.loadConversation(id)));
    this.conversation = stored || new Conversation();
    this.#noteOpen();
    const own = stored && (recallRecord(`options.${id}`) ?? stored.options);
    this.#options.restore((name) => (own ? own[name] : recall(`chat.${name}`)));
    enter(this.#input, recall(`unsent.${this.#slot}`) ?? "");
    const images = await this.#guarded(saved.loadAttachments(this.#slot));
    this.#loaded = true;
    this.#attachments.set(images ?? []);
  }

  reopen() {
    return this.open(recall("conversation"));
  }

  /** Each conversation has its own options, and new ones share theirs. */
  #keepOptions() {
    const values = this.#options.values();
    if (this.#slot !== NEW) return rememberRecord(`options.${this.#slot}`, values);
    for (const [name, value] of Object.entries(values)) remember(`chat.${name}`, value);
  }

  keepImages(images) {
    if (this.#loaded) this.#guarded(saved.storeAttachments(this.#slot, images));
  }

  async store(conversation) {
    clearTimeout(this.#timers.get(conversation));
    this.#timers.delete(conversation);
    if (this.#deleted.has(conversation.id) || !conversation.turns.length) return;
    this.#noteOpen();
    await this.#guarded(saved.storeConversation(conversation));
    this.#noteOpen();
  }

  storeSoon(conversation) {
    if (this.#timers.has(conversation)) return;
    const store = () => this.store(conversation);
    this.#timers.set(conversation, setTimeout(store, STORE_EVERY_MS));
  }

  async delete(id) {
    this.#deleted.add(id);
    for (const name of ["unsent", "options"]) remember(`${name}.${id}`, "");
    (await saved.loadConversation(id))?.turns.forEach(forgetEdit);
    await saved.deleteConversation(id);
  }

  #flush() {
    for (const conversation of this.#timers.keys()) this.store(conversation);
  }

  #noteOpen() {
    remember("conversation", this.#slot === NEW ? "" : this.#slot, { lasting: false });
  }

  #guarded(promise) {
    return promise.catch((error) => {
      const said = `The browser's storage failed, so a reload may lose this chat: ${error.message}`;
      show(this.warning, notice("warn", said));
    });
  }
}
