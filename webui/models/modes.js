// The three modes of the settings form, and how they map to a recipe's speculative_config.

const LOOKUPS = ["suffix", "ngram-simple", "ngram-mod", "ngram-map-k", "ngram-map-k4v"];
const HEADS = ["mtp", "eagle3", "dflash", "dflash2", "dspark", "lilicorr", "medusa"].map(
  (kind) => `draft-${kind}`,
);

export const MODES = {
  auto: {
    label: "Auto (N-gram)",
    about:
      "Copies drafts from the prompt and earlier text, and learns to draft new text as it serves.",
    // An MTP head may lie in the model's own file.
    types: ["auto", ...LOOKUPS, "learned", "draft-mtp"],
  },
  draft: {
    label: "Custom Draft Model",
    about:
      "A small model or a trained head drafts too. It can help with new text, and takes memory.",
    types: ["auto", "draft-simple", ...HEADS],
  },
  off: { label: "Disabled", about: "Plain decoding: one token a pass.", types: ["none"] },
};

export function modeOf({ spec_type, draft_model }) {
  const types = [spec_type].flat();
  if (types.includes("none")) return "off";
  const runsDraft = types.some((type) => type === "auto" || type.startsWith("draft-"));
  return draft_model && runsDraft ? "draft" : "auto";
}

/**
 * The merge patch that takes `config` to the mode, with the Advanced fields' `changes`. It names
 * only what was changed, since another tab or client may have changed the rest meanwhile.
 */
export function changesFor(config, mode, { spec_type, ...bounds }, draft) {
  const isSame =
    mode === modeOf(config) &&
    (mode === "off" || JSON.stringify(spec_type) === JSON.stringify(config.spec_type)) &&
    (mode !== "draft" || draft === config.draft_model);
  if (mode === "off") return isSame ? {} : { spec_type: "none" };
  if (isSame) return bounds;
  // With a new mode the type is always written, or a label such as "mtp" would choose it.
  const changes = { spec_type, ...bounds };
  if (mode === "draft") {
    return draft === config.draft_model ? changes : { ...changes, draft_model: draft };
  }
  // With a draft still attached, these types would go on running it.
  const attached = modeOf({ spec_type, draft_model: config.draft_model }) === "draft";
  return attached ? { ...changes, draft_model: null } : changes;
}
