// Chooses a draft GGUF, from the disk or by name, and has the server check it against the model.

import { button, field, html, notice, show } from "../page/dom.js";
import { bytes } from "../page/format.js";
import { listCheckpoints, post } from "../server/api.js";
import { failure, inFormWords } from "../page/words.js";
import { downloadStates, downloads, onChange, state } from "../server/state.js";
import { DownloadRow, startDownload } from "./download.js";

const BY_NAME = "";
const TYPING_MS = 500;
const TONES = { compatible: "good", incompatible: "bad", head: "plain", unchecked: "plain" };

export class DraftPicker {
  #model;
  #onDisk = html("select", html("option", { value: BY_NAME }, "By checkpoint name…"));
  #name = html("input.home", {
    placeholder: "org/repo:Q4_0",
    spellcheck: "false",
    autocomplete: "off",
  });
  #nameField = field("Checkpoint", this.#name, "org/repo:QUANT or org/repo:file.gguf");
  #verdict = html("div.draft-verdict", { role: "status" });
  #progress = new DownloadRow();
  #downloadStates = downloadStates(state.stats);
  #typing = null;
  #files = [];
  close = onChange(() => this.#followDownload());

  constructor(model, attached) {
    this.#model = model;
    this.#name.value = attached ?? "";
    const onDisk = field("Draft model", this.#onDisk);
    this.element = html(
      "div.stack",
      onDisk,
      this.#nameField,
      this.#verdict,
      this.#progress.element,
    );
    this.#onDisk.addEventListener("change", () => this.check());
    this.#name.addEventListener("input", () => {
      show(this.#verdict);
      clearTimeout(this.#typing);
      this.#typing = setTimeout(() => this.check(), TYPING_MS);
    });
    this.#listFiles(attached).catch((error) => show(this.#verdict, failure(error)));
  }

  get value() {
    return this.#onDisk.value || this.#name.value.trim();
  }

  /** Shows the verdict, and resolves to whether the draft may be saved. */
  async check() {
    clearTimeout(this.#typing);
    this.#nameField.hidden = this.#onDisk.value !== BY_NAME;
    const listed = this.#files.filter(({ file }) => file === this.value);
    if (listed.length === 1) this.#name.value = listed[0].checkpoint;
    const draft = this.value;
    this.#progress.update(this.#download);
    const say = (...nodes) => draft === this.value && show(this.#verdict, nodes);
    if (!draft) {
      say(
        notice("plain", "Choose a small model of the same family, or a head trained for this one."),
      );
      return false;
    }
    say(notice("plain", "Checking the vocabularies…"));
    const { verdict, message, warning } = await post("checkpoints/check_draft", {
      model_name: this.#model,
      draft_model: draft,
    }).catch((error) => ({ verdict: "incompatible", message: error.message }));
    if (this.#download?.status === "downloading") {
      say();
      return false;
    }
    if (verdict === "not_downloaded") {
      say(
        notice(
          "warn",
          `${message} `,
          button("Download and check", () => this.#fetch(draft)),
        ),
      );
      return false;
    }
    const fits =
      verdict === "compatible" && html("b", warning ? "Too large to help. " : "Compatible. ");
    say(
      notice(
        warning ? "warn" : TONES[verdict],
        fits,
        inFormWords(message),
        warning && ` ${warning}`,
      ),
    );
    return verdict !== "incompatible" && draft === this.value;
  }

  get #download() {
    return downloads().find((each) => each.checkpoint.toLowerCase() === this.value.toLowerCase());
  }

  #followDownload() {
    this.#progress.update(this.#download);
    if (this.#downloadStates === downloadStates(state.stats)) return;
    this.#downloadStates = downloadStates(state.stats);
    this.check();
  }

  async #fetch(checkpoint) {
    try {
      await startDownload({ checkpoint });
      await this.check();
    } catch (error) {
      show(this.#verdict, failure(error));
    }
  }

  async #listFiles(attached) {
    const canDraft = ({ kind }) => kind === "model" || kind === "head";
    const data = (await listCheckpoints()).filter(canDraft);
    const option = ({ checkpoint, file, size }) =>
      html("option", { value: checkpoint, title: checkpoint }, `${file} (${bytes(size)})`);
    this.#files = data.sort((a, b) => a.size - b.size);
    this.#onDisk.prepend(html("optgroup", { label: "On disk" }, data.map(option)));
    const isListed = this.value === attached && data.some((each) => each.checkpoint === attached);
    this.#onDisk.value = isListed ? attached : BY_NAME;
    await this.check();
  }
}
