// A button that copies a text, and shows whether it could.

import { iconButton } from "./dom.js";

const SHEETS = "M9 9h11v11H9zM15 5.5V4H4v11h1.5";
const SHOWN_MS = 1500;

export function copyButton(label, text) {
  const button = iconButton(label, SHEETS, async () => {
    button.dataset.outcome = (await copy(text())) ? "Copied" : "The browser refused";
    setTimeout(() => delete button.dataset.outcome, SHOWN_MS);
  });
  return button;
}

async function copy(text) {
  if (navigator.clipboard) {
    return navigator.clipboard.writeText(text).then(
      () => true,
      () => false,
    );
  }
  // A page that is served over plain HTTP from another machine has no clipboard API.
  const supply = (event) => {
    event.preventDefault();
    event.clipboardData.setData("text/plain", text);
  };
  document.addEventListener("copy", supply);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", supply);
  return copied;
}
