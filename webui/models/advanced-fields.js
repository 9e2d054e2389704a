// The drafter's type, the n-gram sizes and the bounds on a draft.

import { field, html, select, show } from "../page/dom.js";
import { fold, numberFields } from "./fields.js";
import { MODES, modeOf } from "./modes.js";
import { LABELS } from "../page/words.js";

const LIMITS = {
  ngram_size_n: { min: 1, max: 1024 },
  ngram_size_m: { min: 1, max: 1024 },
  ngram_min_hits: { min: 1 },
  draft_min: { min: 0, max: 1024 },
  draft_max: { min: 0, max: 1024 },
  draft_p_min: { min: 0, max: 1, step: "any" },
};
const SCHEDULES = { measured: "measured", heuristic: "heuristic", fixed: "fixed" };
const HINT =
  "Only the measured schedule holds back draft tokens that would not pay. The n-gram sizes are " +
  "for the ngram types: suffix, which auto uses, finds matches of any length.";

export function advancedFields(recipe) {
  const config = recipe.speculative_config;
  const type = html("select");
  const schedule = select(SCHEDULES, config.schedule);
  const numbers = numberFields(recipe, "speculative_config", LIMITS);
  const overridden = Object.keys(config.drafters).join(", ");
  const element = fold(
    "Advanced",
    html("div.columns", field(LABELS.spec_type, type), field(LABELS.schedule, schedule)),
    html("div.columns.narrow", numbers.fields),
    html("small", HINT),
    overridden !== "" &&
      html("small", `The recipe's own bounds for ${overridden} come before these.`),
  );

  /** A recipe's list of types is offered as one choice, so that it survives a save. */
  function setMode(mode) {
    const own = modeOf(config) === mode ? [config.spec_type] : [];
    const values = [...own, ...MODES[mode].types].map((each) => JSON.stringify(each));
    const option = (value) => html("option", { value }, [JSON.parse(value)].flat().join(" + "));
    show(type, [...new Set(values)].map(option));
    // A bad value in a field that is only hidden would block the form without a word.
    element.hidden = element.lastChild.disabled = mode === "off";
  }

  function changes() {
    const scheduled = schedule.value !== config.schedule && { schedule: schedule.value };
    return { spec_type: JSON.parse(type.value), ...scheduled, ...numbers.changes() };
  }

  return { element, setMode, changes };
}
