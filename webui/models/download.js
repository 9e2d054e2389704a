// A download with its progress bar and a way to cancel it.

import { button, html, notice, show } from "../page/dom.js";
import { bytes } from "../page/format.js";
import { ApiError, stream, wasAborted } from "../server/api.js";
import { refresh } from "../server/state.js";
import { inFormWords } from "./words.js";

const STAGES = { download: "Downloading", convert: "Converting", quantize: "Quantizing" };

/** Draws in `place`, and resolves to the closing event if the files are now whole. */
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
    let last = null;
    for await (const progress of stream("pull", body, control.signal)) {
      last = progress;
      bar.value = progress.percent;
      if (progress.stage) text.textContent = describe(progress);
    }
    if (!last || last.stage) throw new ApiError("The download was cut off.");
    await refresh({ recipes: true });
    show(place);
    return last;
  } catch (error) {
    show(place, !wasAborted(error) && notice("bad", inFormWords(error.message)));
    return null;
  }
}

function describe({ stage, file, bytes_downloaded, bytes_total, percent }) {
  const amount = bytes_total
    ? `${bytes(bytes_downloaded)} of ${bytes(bytes_total)}`
    : `${percent}%`;
  return `${STAGES[stage]} ${file}: ${amount}`;
}
