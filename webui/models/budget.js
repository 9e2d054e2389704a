// The memory budget, and each loaded model's share of it.

import { html } from "../page/dom.js";
import { bytes } from "../page/format.js";
import { legend, meter } from "../reply/figures.js";
import { state } from "../server/state.js";

const SERIES = ["weights", "cache", "drafter", "experts"];

export function budgetFigure() {
  const { memory, models } = state.stats;
  if (state.problem) return null;
  const loaded = models.filter((each) => each.memory_bytes > 0);
  const { budget_bytes: budget, used_bytes: used, host_free_bytes: free } = memory;
  const whole = Math.max(budget ?? used + free, used);
  const series = (index) => SERIES[index % SERIES.length];
  const label = ({ model_name, memory_bytes, pinned }) =>
    `${model_name} ${bytes(memory_bytes)}${pinned ? ", pinned" : ""}`;
  return html(
    "figure.card.placement.budget",
    meter(
      budget ? "Memory budget" : "Memory",
      budget
        ? `${bytes(used)} of ${bytes(budget)} in use`
        : `Models take ${bytes(used)}, and ${bytes(free)} of RAM is free`,
      loaded.map((each, index) => [series(index), each.memory_bytes / whole]),
    ),
    legend(loaded.map((each, index) => [series(index), label(each)])),
  );
}
