// Searches Hugging Face, and lists a repository's quantizations with whether each would fit.

import { button, field, html, notice, show } from "../page/dom.js";
import { bytes, count } from "../page/format.js";
import { failure } from "../page/words.js";
import { lookUp } from "../server/api.js";

const FITS = {
  gpu: ["good", "Fits on the GPU"],
  cpu: ["good", "Fits in memory"],
  split: ["warn", "Fits across the GPU and the CPU"],
  no: ["bad", "Too large for the memory"],
};
const GATED =
  "This repository is gated. Accept its terms on Hugging Face, and start the server with HF_TOKEN.";

export class HubBrowser {
  #query = html("input", { type: "search", required: true, placeholder: "qwen3 coder" });
  #add;
  #asked = 0;
  found = html("div.stack.found", { role: "status" });
  form = html(
    "form.row.search",
    { onsubmit: (event) => this.#search(event) },
    field("Search Hugging Face", this.#query),
    html("button", "Search"),
  );

  /** `add(checkpoint, projector)` starts a download. */
  constructor(add) {
    this.#add = add;
  }

  clear() {
    this.#asked++;
    show(this.found);
  }

  /** For a repository's name or URL, or a checkpoint in one. `back` are the nodes to return to. */
  showRepository(checkpoint, back) {
    const returning =
      back && button("Back to the results", () => show(this.found, back), { class: "home" });
    return this.#lookUp("hub/files", { checkpoint }, (repo) => this.#repository(repo), returning);
  }

  #search(event) {
    event.preventDefault();
    const search = this.#query.value.trim();
    if (/:\/\/|\.co\//.test(search)) return this.showRepository(search);
    this.#lookUp("hub/models", { search }, ({ data }) => {
      if (!data.length) return notice("plain", `No repository of GGUFs matches “${search}”.`);
      const list = html("ul.choices");
      return show(
        list,
        data.map((repo) => this.#result(repo, list)),
      );
    });
  }

  async #lookUp(route, query, draw, after) {
    const turn = ++this.#asked;
    show(this.found, notice("plain", "Asking Hugging Face…"));
    const nodes = await lookUp(route, query).then(draw, failure);
    if (turn !== this.#asked) return;
    show(this.found, nodes, after && html("div.actions", after));
    if (after) (this.found.querySelector("h3") ?? after).focus();
  }

  #result({ repo, downloads, gated }, list) {
    const about = [`${count(downloads)} downloads`, gated && "gated"].filter(Boolean).join(" · ");
    const choose = () => this.showRepository(repo, list);
    return html("li", button([html("b", repo), html("span.muted", about)], choose));
  }

  #repository({ repo, is_closed, quantizations, projector, convertible }) {
    if (!quantizations.length) {
      const advice = convertible
        ? " Add converts its safetensors, if they are of a known kind."
        : "";
      return notice(convertible ? "plain" : "bad", `${repo} publishes no GGUF model.${advice}`);
    }
    const sees = html("input", { type: "checkbox", checked: true });
    const row = ({ name, checkpoint, size, fit, spare_bytes, fits_disk, is_named, downloaded }) => {
      const [tone, verdict] = fits_disk ? FITS[fit] : ["bad", "Too large for the disk"];
      const add = () =>
        this.#add(checkpoint, projector && sees.checked ? projector.checkpoint : null);
      const spare =
        tone !== "bad" && html("span.muted", ` with ${bytes(spare_bytes)} left for the context`);
      return html(
        "li",
        { "data-tone": tone, "aria-current": is_named && "true" },
        html("b", name),
        html("span.size", bytes(size)),
        html("span.fit", html("span.swatch"), verdict, spare),
        button(downloaded ? "Add" : "Download", add, {
          "aria-label": `${downloaded ? "Add" : "Download"} ${name}`,
          disabled: is_closed && !downloaded,
        }),
      );
    };
    return [
      html("h3", { tabindex: -1 }, repo),
      is_closed && notice("warn", GATED),
      projector &&
        html("label.check", sees, `With its projector, to read images (${bytes(projector.size)})`),
      html("ul.choices.quantizations", quantizations.map(row)),
    ];
  }
}
