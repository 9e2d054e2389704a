// A download's progress, or why it failed. It belongs to the server, and outlasts the page.

import { button, html, notice, show, showChanged } from "../page/dom.js";
import { bytes } from "../page/format.js";
import { failure, inFormWords } from "../page/words.js";
import { post } from "../server/api.js";
import { isAdmin, refresh } from "../server/state.js";

const STAGES = { download: "Downloading", convert: "Converting", quantize: "Quantizing" };

/** Resolves to { model_name, is_new } once the download has begun. */
export async function startDownload(body) {
  const begun = await post("pull", { ...body, wait: false });
  await refresh({ recipes: true });
  return begun;
}

export class DownloadRow {
  #name = null;
  #text = html("div");
  #bar = html("progress", { max: 100, "aria-label": "Download" });
  #stop = button("", () => this.#cancel());
  #outcome = html("div");
  element = html("div.download", html("div", this.#text, this.#bar, this.#outcome), this.#stop);

  /** Without a download, it is hidden. */
  update(download) {
    this.element.hidden = !download;
    if (!download) return show(this.#outcome);
    const { model_name, status, percent, file } = download;
    this.#name = model_name;
    this.#bar.hidden = status !== "downloading";
    if (file) this.#bar.value = percent;
    else this.#bar.removeAttribute("value");
    showChanged(this.#text, download, () => describe(download));
    showChanged(this.#stop, status, () => (status === "downloading" ? "Cancel" : "Discard"));
    this.#stop.hidden = !isAdmin();
  }

  async #cancel() {
    try {
      await post("downloads/control", { model_name: this.#name, action: "cancel" });
    } catch (error) {
      show(this.#outcome, failure(error));
    }
    await refresh({ recipes: true });
  }
}

function describe({ status, error, stage, file, bytes_downloaded, bytes_total, percent }) {
  if (status === "error") return notice("bad", inFormWords(error));
  const come = bytes(bytes_downloaded);
  if (status === "incomplete") return `Part of it, ${come}, has come. Download goes on from there.`;
  if (!file) return "Looking for the files…";
  return `${STAGES[stage]} ${file}: ${bytes_total ? `${come} of ${bytes(bytes_total)}` : `${percent}%`}`;
}
