// What the page knows about the server, kept fresh by polling.

import { clock } from "../page/format.js";
import { recall, remember } from "../page/storage.js";
import { get, lookUp } from "./api.js";

const POLL_MS = 1000;
// Listing the recipes reads the disk.
const POLLS_PER_LISTING = 10;
const FEW_REQUESTS = 20;
const ALL_REQUESTS = 200;

export const state = {
  stats: null,
  recipes: [],
  brokenRecipes: [],
  hiddenModels: [],
  model: null,
  problem: null,
  locked: false,
  // Set by the view in front, if it draws the ended requests.
  showsRequests: false,
};

const listeners = new Set();
// Answers can overtake each other, and an older one must not undo a newer.
const newest = { asked: 0, stats: 0, listing: 0 };

/** Returns a function that ends the listening. */
export function onChange(listener) {
  listeners.add(listener);
  return () => listeners.delete(listener);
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

export function lastHeard() {
  return `This is how things stood at ${clock(state.stats.time)}, when the server last answered.`;
}

/** The server's figures of a request, by the id of its reply, while it runs or once it has ended. */
export function requestOf(replyId, list) {
  return state.stats?.[list].find((each) => replyId?.endsWith(each.id));
}

export function recipeOf(name) {
  return state.recipes.find((each) => each.model_name === name);
}

export function readsImages(name) {
  return recipeOf(name)?.reads_images ?? false;
}

/** Those that run and those that failed. */
export function downloads() {
  return state.stats?.downloads ?? [];
}

export function downloadStates(stats) {
  return JSON.stringify(stats?.downloads.map((each) => [each.model_name, each.status]));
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
    const stats = await get(`stats?recent=${state.showsRequests ? ALL_REQUESTS : FEW_REQUESTS}`);
    // A download that begins or ends changes what is on disk.
    const isStale = recipes || downloadStates(stats) !== downloadStates(state.stats);
    const listing = isStale && (await lookUp("recipes"));
    if (listing && turn > newest.listing) {
      newest.listing = turn;
      const { data, broken, hidden } = listing;
      Object.assign(state, { recipes: data, brokenRecipes: broken, hiddenModels: hidden });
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
