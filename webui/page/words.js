// The forms' names for a recipe's keys, which the server's messages are put into too.

import { notice } from "./dom.js";

export const LABELS = {
  spec_type: "Type",
  schedule: "Schedule",
  draft_model: "Draft model",
  ngram_size_n: "N-gram lookup length",
  ngram_size_m: "N-gram continuation",
  ngram_min_hits: "N-gram hits needed",
  draft_min: "Shortest draft",
  draft_max: "Longest draft",
  draft_p_min: "Minimum confidence",
  temperature: "Temperature",
  top_p: "Top-p",
  top_k: "Top-k",
  min_p: "Min-p",
  repeat_penalty: "Repeat penalty",
  presence_penalty: "Presence penalty",
  max_tokens: "Max tokens",
  reasoning_budget: "Reasoning budget",
  ctx_size: "Context size",
  gpu_layers: "Layers on the GPU",
  cpu_moe_layers: "Experts on the CPU",
  model_name: "Name",
  main: "Checkpoint",
  checkpoint: "Checkpoint",
  mmproj: "Projector",
};

const SECTION = "(?:speculative_config|recipe_options|sampling|checkpoints)";
// A key stands alone or after its section. Within a path or a file's name it is left as it is.
const KEY = new RegExp(
  String.raw`(?<![\w/.\\-])(['\x60]?)(?:${SECTION}\.)?(${Object.keys(LABELS).join("|")})\1` +
    String.raw`(?![\w/\\-]|\.\w)`,
  "g",
);

// A fault begins with the recipe's name and section, which the form already stands for.
const WHERE = new RegExp(String.raw`^(?:"(?:[^"\\]|\\.)*": )?(?:${SECTION}: )?`);
// The server gives advice for the command line and the API, where the page has a button.
const ADVICE = [
  [/Run `foredraft pull [^`]*`(?:, or use \/v1\/pull)?/g, "Download it under Models"],
  [/with POST \/v1\/recipes/g, "in its Settings"],
  [/ `foredraft list` shows the \w+\./g, ""],
  [/Name it as checkpoints\.mmproj of its model/g, "Choose it in its model's Settings"],
  [/(?<=raise ctx_size) in the recipe/g, " in the model's Settings"],
  [/, and messages\[\S+ is of type '[^']*'/g, ", and this message has an image"],
  [/messages\[\d+\]\.content\[\d+\]\S*/g, "An image"],
  [/its recipe has checkpoints\.mmproj/g, "its Settings give it a projector"],
  [/Its recipe names no checkpoints\.mmproj/g, "Its Settings give it no projector"],
];

/** `labels` overrides the names, for a form that sends a field under another's key. */
export function inFormWords(message, labels = {}) {
  // Alone and unquoted, a key such as "schedule" is a plain word.
  const label = (found, _, key) =>
    /[_.'`]/.test(found) ? `“${labels[key] ?? LABELS[key]}”` : found;
  const advised = ADVICE.reduce((text, [said, meant]) => text.replace(said, meant), message);
  return advised.replace(WHERE, "").replace(KEY, label);
}

export function failure(error, labels) {
  return notice("bad", inFormWords(error.message, labels));
}
