// What the page knows about the server, kept fresh by polling.

import { recall, remember } from "../page/storage.js";
import { get, listRecipes } from "./api.js";

const POLL_MS = 1000;
// Listing the recipes reads the disk.
const POLLS_PER_LISTING = 10;
const RECENT_REQUESTS = 60;

export const state = {
  stats: null,
  recipes: [],
  brokenRecipes: [],
  model: null,
  problem: null,
  locked: false,
};

const listeners = [];
// Answers can overtake each other, and an older one must not undo a newer.
const newest = { asked: 0, stats: 0, listing: 0 };

export function onChange(listener) {
  listeners.push(listener);
}

/** Whether the page's key may manage models, and see every key's requests. */
export function isAdmin() {
  return state.stats?.key.admin ?? false;
}

export function statusOf(name) {
  return state.stats?.models.find((each) => each.model_name === name);
}

/** What was last heard says nothing about a server that has since gone quiet. */
export function stateOf(name) {
  return state.problem ? "unknown" : (statusOf(name)?.state ?? "unloaded");
}

/** The server's figures of a request, by the id of its reply, while it runs or once it has ended. */
export function requestOf(replyId, list) {
  return state.stats?.[list].find((each) => replyId?.endsWith(each.id));
}

export function recipeOf(name) {
  return state.recipes.find((each) => each.model_name === name);
}

export function usableModels() {
  const usable = (each) => each.downloaded || statusOf(each.model_name)?.state === "ready";
  const chats = (each) => each.recipe_options.task === "generate";
  return state.recipes.filter((each) => usable(each) && chats(each)).map((each) => each.model_name);
}

export function chooseModel(name) {
  remember("model", name, { lasting: false });
  announce();
}

export async function refresh({ recipes = false } = {}) {
  const turn = ++newest.asked;
  try {
    const stats = await get(`stats?recent=${RECENT_REQUESTS}`);
    const listing = recipes && (await listRecipes());
    if (listing && turn > newest.listing) {
      newest.listing = turn;
      Object.assign(state, { recipes: listing.data, brokenRecipes: listing.broken });
    }
    if (turn > newest.stats) Object.assign(state, { stats, problem: null, locked: false });
  } catch (error) {
    const locked = error.status === 401;
    const problem = locked ? "This server needs its API key." : error.message;
    if (turn > newest.stats) Object.assign(state, { problem, locked });
  }
  newest.stats = Math.max(newest.stats, turn);
  announce();
}

export async function startPolling() {
  await refresh({ recipes: true });
  for (let polls = 1; ; polls++) {
    await new Promise((resume) => setTimeout(resume, POLL_MS));
    if (document.hidden || state.locked) continue;
    const unsettled = state.problem !== null || state.stats.phase !== "serving";
    await refresh({ recipes: unsettled || polls % POLLS_PER_LISTING === 0 });
  }
}

function announce() {
  const names = usableModels();
  const preferred = [recall("model"), state.stats?.default_model, names[0]];
  state.model = preferred.find((name) => names.includes(name)) ?? null;
  for (const listener of listeners) listener();
}
