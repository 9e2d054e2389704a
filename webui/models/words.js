// The forms' names for a recipe's keys, which the server's messages are put into too.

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
};

const SECTION = "(?:speculative_config|recipe_options|sampling)";
// A key stands alone or after its section. Within a path or a file's name it is left as it is.
const KEY = new RegExp(
  String.raw`(?<![\w/.\\-])(['\x60]?)(?:${SECTION}\.)?(${Object.keys(LABELS).join("|")})\1` +
    String.raw`(?![\w/\\-]|\.\w)`,
  "g",
);

export function inFormWords(message) {
  // Alone and unquoted, a key such as "schedule" is a plain word.
  const label = (found, _, key) => (/[_.'`]/.test(found) ? `“${LABELS[key]}”` : found);
  return message.replace(new RegExp(`^${SECTION}: `), "").replace(KEY, label);
}
