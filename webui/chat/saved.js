// Conversations, and images that are not sent yet, in the browser's IndexedDB.

import { Conversation, newId } from "./conversation.js";

const VERSION = 1;
// The list reads only the summaries, since a conversation may hold megabytes of images.
const STORES = ["conversations", "summaries", "attachments"];

let opened = null;

function outcome(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = (event) => reject(event.target.error ?? request.error);
  });
}

async function open() {
  const request = indexedDB.open("foredraft", VERSION);
  request.onupgradeneeded = () => STORES.forEach((name) => request.result.createObjectStore(name));
  return outcome(request);
}

/** Resolves to what `work(stores)` gave, once its changes are committed. */
async function transact(mode, work) {
  const transaction = (await (opened ??= open())).transaction(STORES, mode);
  const stores = Object.fromEntries(STORES.map((name) => [name, transaction.objectStore(name)]));
  return (await Promise.all([work(stores), outcome(transaction)]))[0];
}

/** Newest first: { id, title, updatedAt, turns }. */
export async function listConversations() {
  const all = await transact("readonly", ({ summaries }) => outcome(summaries.getAll()));
  return all.sort((a, b) => b.updatedAt - a.updatedAt);
}

export async function loadConversation(id) {
  const stored = await transact("readonly", ({ conversations }) => outcome(conversations.get(id)));
  return stored && Conversation.revive(stored);
}

/** If another tab has stored it meanwhile, this one takes a new id, so that both are kept. */
export function storeConversation(conversation) {
  return transact("readwrite", async ({ conversations, summaries }) => {
    const stored = await outcome(summaries.get(conversation.id));
    if (stored?.revision > conversation.revision) conversation.id = newId();
    const { id, title, updatedAt } = conversation;
    const revision = ++conversation.revision;
    conversations.put(conversation, id);
    summaries.put({ id, title, updatedAt, revision, turns: conversation.path().length }, id);
  });
}

export function deleteConversation(id) {
  return transact("readwrite", (stores) =>
    Object.values(stores).forEach((each) => each.delete(id)),
  );
}

export async function loadAttachments(id) {
  return (await transact("readonly", ({ attachments }) => outcome(attachments.get(id)))) ?? [];
}

export function storeAttachments(id, images) {
  return transact("readwrite", ({ attachments }) =>
    images.length ? attachments.put(images, id) : attachments.delete(id),
  );
}
