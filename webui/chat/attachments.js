// Images for a message: picked, pasted or dropped.

import { html, iconButton, notice, show } from "../page/dom.js";
import { readsImages, state } from "../server/state.js";

const PICTURE = "M4 5h16v14H4zM4 16l5-5 4 4 3-3 4 4M15.5 9h.01";
const CROSS = "M7 7l10 10M17 7 7 17";
const LONGEST_SIDE = 2048;

export class Attachments {
  // { name, url }, each a data URL.
  images = [];
  #list = html("div.images");
  #remark = html("div");
  #picker = html("input", { type: "file", accept: "image/*", multiple: true, hidden: true });
  #onChange;
  element = html("div.attachments", this.#list, this.#remark, this.#picker);
  button = iconButton("Attach an image", PICTURE, () => this.canBeRead() && this.#picker.click());

  constructor(onChange) {
    this.#onChange = onChange;
    this.#picker.addEventListener("change", async () => {
      await this.#add([...this.#picker.files]);
      this.#picker.value = "";
    });
  }

  /** Takes the files that are pasted or dropped anywhere in `place`. */
  listenTo(place) {
    const take = (event, { files }) => {
      if (!files.length) return;
      event.preventDefault();
      event.stopPropagation();
      this.#add([...files]);
    };
    // A word processor puts a picture of the copied text beside the text.
    place.addEventListener("paste", (event) => {
      if (!event.clipboardData.getData("text/plain")) take(event, event.clipboardData);
    });
    place.addEventListener("drop", (event) => take(event, event.dataTransfer));
    place.addEventListener("dragover", (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    });
  }

  set(images) {
    this.images = images;
    const remove = (image) => this.set(this.images.filter((other) => other !== image));
    const item = (image) =>
      html(
        "span",
        thumbnail(image),
        iconButton(`Remove ${image.name}`, CROSS, () => remove(image)),
      );
    show(this.#list, images.map(item));
    show(this.#remark);
    this.#onChange(images);
  }

  /** Says so if the chosen model cannot read images. */
  canBeRead() {
    if (readsImages(state.model)) return true;
    const reason = `${state.model} cannot read images: it has no projector. Choose a vision model.`;
    show(this.#remark, notice("warn", reason));
    return false;
  }

  async #add(files) {
    if (!this.canBeRead()) return;
    const remarks = [];
    for (const file of files) {
      const bitmap = await createImageBitmap(file).catch(() => null);
      if (!bitmap) {
        remarks.push(notice("bad", `${file.name} is not an image that this browser can read.`));
        continue;
      }
      const scale = Math.min(1, LONGEST_SIDE / Math.max(bitmap.width, bitmap.height));
      if (scale < 1)
        remarks.push(notice("plain", `${file.name} is scaled to ${LONGEST_SIDE} pixels.`));
      this.set([...this.images, { name: file.name, url: encoded(bitmap, scale, file.type) }]);
    }
    show(this.#remark, remarks);
  }
}

export function thumbnail({ name, url }) {
  return html("img", { src: url, alt: name, title: name });
}

/** Drawn anew, since llama.cpp reads no WebP, and ignores transparency and a photo's rotation. */
function encoded(bitmap, scale, type) {
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = html("canvas", { width, height });
  const context = canvas.getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL(type === "image/png" ? type : "image/jpeg", 0.92);
}
