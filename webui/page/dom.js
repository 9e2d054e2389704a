// Builds elements. A string is always a text node, so nothing given here can become markup.

/** `html("p.note.small", { title, onclick, style: { "--share": 0.5 } }, ...children)` */
export const html = builder("http://www.w3.org/1999/xhtml");
export const svg = builder("http://www.w3.org/2000/svg");
export const mathml = builder("http://www.w3.org/1998/Math/MathML");

function builder(namespace) {
  return (selector, ...rest) => {
    const [tag, ...classes] = selector.split(".");
    return fill(document.createElementNS(namespace, tag), classes, rest);
  };
}

function fill(element, classes, rest) {
  if (classes.length) element.classList.add(...classes);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name.startsWith("on")) {
      element.addEventListener(name.slice(2), value);
    } else if (name === "style") {
      // The page's policy forbids the style attribute, but not the object model.
      for (const [key, setting] of Object.entries(value)) element.style.setProperty(key, setting);
    } else {
      element.setAttribute(name, value === true ? "" : value);
    }
  }
  return show(element, rest);
}

/** Replaces the children. Lists are flattened; null and false are left out. */
export function show(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) element.append(child);
  }
  return element;
}

const drawnFrom = new WeakMap();

/** Like `show`, but only when `data` has changed, so that polling disturbs no selection. */
export function showChanged(element, data, build) {
  const signature = JSON.stringify(data);
  if (drawnFrom.get(element) === signature) return;
  drawnFrom.set(element, signature);
  show(element, build());
}

export function button(text, onclick, attributes = {}) {
  return html("button", { type: "button", onclick, ...attributes }, text);
}

let fields = 0;

export function field(label, control, hint) {
  control.id = `field-${++fields}`;
  if (hint) control.setAttribute("aria-describedby", `${control.id}-hint`);
  return html(
    "div.field",
    html("label", { for: control.id }, label),
    control,
    hint && html("small", { id: `${control.id}-hint` }, hint),
  );
}

export function numberInput(attributes) {
  return html("input", { type: "number", ...attributes });
}

export function numberOf(input) {
  return input.value === "" ? null : input.valueAsNumber;
}

/** `tone` is good, warn, bad or plain. */
export function notice(tone, ...children) {
  return html("p.notice", { "data-tone": tone, role: tone === "bad" && "alert" }, children);
}

export function select(choices, value) {
  const option = ([key, label]) => html("option", { value: key, selected: key === value }, label);
  return html("select", Object.entries(choices).map(option));
}

export function iconButton(label, path, onclick, attributes = {}) {
  const picture = svg("svg", { viewBox: "0 0 24 24", "aria-hidden": "true" });
  picture.append(svg("path", { d: path }));
  const names = { "aria-label": label, title: label };
  return button(picture, onclick, { class: "icon", ...names, ...attributes });
}

export function openDialog(title, content) {
  const dialog = html("dialog", { "aria-label": title }, html("h2", title), content);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}
