// A picture of what a model puts on each device.

import { html, notice } from "../page/dom.js";
import { bytes, count, plural } from "../page/format.js";
import { legend, meter } from "../reply/figures.js";
import { inFormWords } from "../page/words.js";

const PARTS = {
  weight_bytes: ["weights", "Weights"],
  expert_bytes: ["experts", "Experts"],
  expert_cache_bytes: ["experts", "Cache of experts"],
  cache_bytes: ["cache", "KV cache"],
  compute_bytes: ["plain", "Compute buffers"],
  draft_bytes: ["drafter", "Draft"],
};

export function placementFigure(placement, { withNotes = true } = {}) {
  const { context_size, layers, gpu_layers, moe_layers, cpu_moe_layers, notes } = placement;
  const said = [
    `A context of ${plural(context_size, "token")}.`,
    gpu_layers
      ? `${count(gpu_layers)} of ${plural(layers, "layer")} on the GPU.`
      : "All on the CPU.",
    gpu_layers > 0 &&
      moe_layers > 0 &&
      `The experts of ${count(cpu_moe_layers)} of ${plural(moe_layers, "layer")} on the CPU.`,
  ];
  return html(
    "figure.placement.stack",
    html("figcaption", said.filter(Boolean).join(" ")),
    placement.devices.map(deviceFigure),
    withNotes && notes.map((sentence) => notice("warn", inFormWords(sentence))),
  );
}

function deviceFigure(device) {
  const parts = Object.entries(PARTS)
    .filter(([key]) => device[key] > 0)
    .map(([key, [series, name]]) => ({ series, name, size: device[key] }));
  const used = parts.reduce((sum, { size }) => sum + size, 0);
  const whole = Math.max(used, device.free_bytes);
  const shared = device.shares_host_memory && device.kind !== "cpu" ? ", shared with the CPU" : "";
  return html(
    "div.device",
    { role: "group", "aria-label": device.name },
    meter(
      device.name,
      `${bytes(used)} of ${bytes(device.free_bytes)} free${shared}`,
      parts.map(({ series, size }) => [series, size / whole]),
    ),
    legend(parts.map(({ series, name, size }) => [series, `${name} ${bytes(size)}`])),
  );
}
