// The drafter's type, the n-gram sizes and the bounds on a draft.

import { field, html, numberInput, numberOf, show } from "../page/dom.js";
import { MODES, modeOf } from "./modes.js";

const NUMBERS = {
  ngram_size_n: ["N-gram lookup length", { min: 1, max: 1024 }],
  ngram_size_m: ["N-gram continuation", { min: 1, max: 1024 }],
  ngram_min_hits: ["N-gram hits needed", { min: 1 }],
  draft_min: ["Shortest draft", { min: 0, max: 1024 }],
  draft_max: ["Longest draft", { min: 0, max: 1024 }],
  draft_p_min: ["Minimum confidence", { min: 0, max: 1, step: "any" }],
};
const SCHEDULES = ["measured", "heuristic", "fixed"];
const HINT =
  "Only the measured schedule holds back draft tokens that would not pay. The n-gram sizes are for " +
  "the ngram types: suffix, which auto uses, finds matches of any length.";

export function advancedFields(config) {
  const type = html("select");
  const schedule = html(
    "select",
    SCHEDULES.map((name) => html("option", name)),
  );
  schedule.value = config.schedule;
  const inputs = Object.entries(NUMBERS).map(([key, [, limits]]) => [
    key,
    numberInput({ ...limits, value: config[key], placeholder: "Default" }),
  ]);
  const element = html(
    "details.advanced",
    html("summary", "Advanced"),
    html(
      "div.stack",
      html("div.columns", field("Type", type), field("Schedule", schedule)),
      html(
        "div.columns.narrow",
        inputs.map(([key, input]) => field(NUMBERS[key][0], input)),
      ),
      html("small", HINT),
    ),
  );
  element.addEventListener("invalid", () => (element.open = true), true);

  /** A recipe's list of types is offered as one choice, so that it survives a save. */
  function setMode(mode) {
    const own = modeOf(config) === mode ? [config.spec_type] : [];
    const values = [...own, ...MODES[mode].types].map((each) => JSON.stringify(each));
    const option = (value) => html("option", { value }, [JSON.parse(value)].flat().join(" + "));
    show(type, [...new Set(values)].map(option));
    element.hidden = mode === "off";
  }

  function values() {
    const numbers = Object.fromEntries(inputs.map(([key, input]) => [key, numberOf(input)]));
    return { spec_type: JSON.parse(type.value), schedule: schedule.value, ...numbers };
  }

  return { element, setMode, values };
}
