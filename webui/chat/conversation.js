// A conversation is a tree of turns, so that an edit or a regenerated reply discards nothing.

import { Reply } from "../reply/reply.js";

const TITLE_LENGTH = 80;

export function newId() {
  return `${Date.now().toString(36)}-${Math.random().toString(36).slice(2)}`;
}

export class Conversation {
  id = newId();
  // How often it has been stored.
  revision = 0;
  updatedAt = 0;
  options = null;
  // Oldest first: { id, parent, text, images, model, reply, leftOut, unseenImages, returned }.
  // `leftOut` counts the earliest turns that were not sent with it, and `unseenImages` the earlier
  // images that its model could not read. A `returned` one went back to the message box.
  turns = [];
  // The id of the last turn of the branch that is shown.
  leaf = null;

  static revive(stored) {
    const turns = stored.turns.map((turn) => ({ ...turn, reply: Reply.revive(turn.reply) }));
    return Object.assign(new Conversation(), stored, { turns });
  }

  get title() {
    return this.path()[0]?.text.trim().split("\n")[0].slice(0, TITLE_LENGTH) || "An image";
  }

  /** The turns from the first to the one with this id. */
  path(id = this.leaf) {
    const byId = new Map(this.turns.map((turn) => [turn.id, turn]));
    const turns = [];
    for (let turn = byId.get(id); turn; turn = byId.get(turn.parent)) turns.push(turn);
    return turns.reverse();
  }

  versionsOf(turn) {
    return this.turns.filter((other) => other.parent === turn.parent);
  }

  add({ parent, text, images, model, leftOut }) {
    const turn = { id: newId(), parent, text, images, model, leftOut, reply: new Reply() };
    this.turns.push(turn);
    this.leaf = turn.id;
    this.updatedAt = Date.now();
    return turn;
  }

  /** Only for a turn that has none after it. */
  remove(turn) {
    this.turns = this.turns.filter((other) => other !== turn);
    if (this.leaf === turn.id) this.leaf = turn.parent;
  }

  /** Shows the newest branch that goes through this turn. */
  choose(turn) {
    for (let next = turn; next; next = this.turns.findLast((each) => each.parent === this.leaf)) {
      this.leaf = next.id;
    }
  }

  /** How many turns a message after this one leaves out. One that got no answer has no say. */
  leftOutAfter(id) {
    const counts = ({ reply }) => reply.answered || !reply.ended;
    return this.path(id).findLast(counts)?.leftOut ?? 0;
  }

  imagesBefore(turn) {
    return this.historyOf(turn).flatMap((each) => each.images).length;
  }

  /** The earlier turns that are sent with this one. */
  historyOf(turn) {
    const earlier = this.path(turn.parent).slice(turn.leftOut);
    return earlier.filter((each) => each.reply.answered);
  }

  messagesFor(turn) {
    const exchange = (each) => [userMessage(each), assistantMessage(each.reply)];
    return [...this.historyOf(turn).flatMap(exchange), userMessage(turn)];
  }
}

function userMessage({ text, images }) {
  if (!images.length) return { role: "user", content: text };
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: text ? [...parts, { type: "text", text }] : parts };
}

function assistantMessage({ content, reasoning }) {
  return { role: "assistant", content, reasoning_content: reasoning || null };
}
