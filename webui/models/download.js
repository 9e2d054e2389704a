// A download with its progress bar and a way to cancel it.

import { button, html, notice, show } from "../page/dom.js";
import { bytes } from "../page/format.js";
import { ApiError, stream, wasAborted } from "../server/api.js";
import { refresh } from "../server/state.js";

const STAGES = { download: "Downloading", convert: "Converting", quantize: "Quantizing" };

/** Draws in `place`, and resolves to whether the files are now whole. */
export async function download(place, body, control = new AbortController()) {
  const bar = html("progress", { max: 100, "aria-label": "Download" });
  const text = html("span.muted", "Looking for the files…");
  show(
    place,
    html(
      "div.download",
      html("div", text, bar),
      button("Cancel", () => control.abort()),
    ),
  );
  try {
    let whole = false;
    for await (const progress of stream("pull", body, control.signal)) {
      whole = !progress.stage;
      bar.value = progress.percent;
      if (!whole) text.textContent = describe(progress);
    }
    if (!whole) throw new ApiError("The download was cut off.");
    await refresh({ recipes: true });
    show(place);
    return true;
  } catch (error) {
    show(place, !wasAborted(error) && notice("bad", error.message));
    return false;
  }
}

function describe({ stage, file, bytes_downloaded, bytes_total, percent }) {
  const amount = bytes_total
    ? `${bytes(bytes_downloaded)} of ${bytes(bytes_total)}`
    : `${percent}%`;
  return `${STAGES[stage]} ${file}: ${amount}`;
}
