// Chooses a draft GGUF, from the disk or by name, and has the server check it against the model.

import { button, field, html, notice, show } from "../page/dom.js";
import { bytes } from "../page/format.js";
import { listCheckpoints, post } from "../server/api.js";
import { download } from "./download.js";
import { inFormWords } from "./words.js";

const BY_NAME = "";
const TYPING_MS = 500;
const TONES = { compatible: "good", incompatible: "bad", head: "plain", unchecked: "plain" };

export class DraftPicker {
  #model;
  #onDisk = html("select", html("option", { value: BY_NAME }, "By checkpoint name…"));
  #name = html("input", { placeholder: "org/repo:Q4_0", spellcheck: "false", autocomplete: "off" });
  #nameField = field("Checkpoint", this.#name, "org/repo:QUANT or org/repo:file.gguf");
  #verdict = html("div.draft-verdict", { role: "status" });
  #progress = html("div");
  #downloading = null;
  #typing = null;

  constructor(model, attached) {
    this.#model = model;
    this.#name.value = attached ?? "";
    const onDisk = field("Draft model", this.#onDisk);
    this.element = html("div.stack", onDisk, this.#nameField, this.#verdict, this.#progress);
    this.#onDisk.addEventListener("change", () => this.check());
    this.#name.addEventListener("input", () => {
      show(this.#verdict);
      clearTimeout(this.#typing);
      this.#typing = setTimeout(() => this.check(), TYPING_MS);
    });
    this.#listFiles(attached).catch((error) => show(this.#verdict, notice("bad", error.message)));
  }

  get value() {
    return this.#onDisk.value || this.#name.value.trim();
  }

  /** Shows the verdict, and resolves to whether the draft may be saved. */
  async check() {
    clearTimeout(this.#typing);
    this.#nameField.hidden = this.#onDisk.value !== BY_NAME;
    const draft = this.value;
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
    }).catch((error) => ({ verdict: "incompatible", message: inFormWords(error.message) }));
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
    say(notice(warning ? "warn" : TONES[verdict], fits, message, warning && ` ${warning}`));
    return verdict !== "incompatible" && draft === this.value;
  }

  close() {
    this.#downloading?.abort();
  }

  async #fetch(checkpoint) {
    this.close();
    this.#downloading = new AbortController();
    this.#name.focus();
    show(this.#verdict);
    await download(this.#progress, { checkpoint }, this.#downloading);
    await this.check();
  }

  async #listFiles(attached) {
    const canDraft = ({ kind }) => kind === "model" || kind === "head";
    const data = (await listCheckpoints()).filter(canDraft);
    const option = ({ checkpoint, file, size }) =>
      html("option", { value: checkpoint, title: checkpoint }, `${file} (${bytes(size)})`);
    data.sort((a, b) => a.size - b.size);
    this.#onDisk.prepend(html("optgroup", { label: "On disk" }, data.map(option)));
    const isListed = this.value === attached && data.some((each) => each.checkpoint === attached);
    this.#onDisk.value = isListed ? attached : BY_NAME;
    await this.check();
  }
}
