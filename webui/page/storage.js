// What the browser remembers. Where it blocks storage, values last until the page is left.

const RECORD_VERSION = 1;
const inMemory = new Map();

export function recall(name) {
  try {
    const key = `foredraft.${name}`;
    return inMemory.get(name) ?? sessionStorage.getItem(key) ?? localStorage.getItem(key);
  } catch {
    return null;
  }
}

export function remember(name, value, { lasting = true } = {}) {
  inMemory.set(name, value ?? "");
  try {
    const key = `foredraft.${name}`;
    for (const storage of [localStorage, sessionStorage]) storage.removeItem(key);
    if (value) (lasting ? localStorage : sessionStorage).setItem(key, value);
  } catch {
    // The copy in memory serves.
  }
}

/** For an object. What another version of the page stored in another shape counts as absent. */
export function recallRecord(name) {
  try {
    const { version, record } = JSON.parse(recall(name));
    return version === RECORD_VERSION ? record : null;
  } catch {
    return null;
  }
}

export function rememberRecord(name, record, options) {
  remember(name, record && JSON.stringify({ version: RECORD_VERSION, record }), options);
}

export function isLasting(name) {
  try {
    return localStorage.getItem(`foredraft.${name}`) !== null;
  } catch {
    return false;
  }
}

/** Makes a field's value outlast a reload. */
export function remembered(name, input) {
  input.value = recall(name) ?? input.value;
  input.addEventListener("input", () => remember(name, input.value));
  return input;
}

/** Sets a field as if it had been typed in, so that its listeners hear of it. */
export function enter(input, value) {
  input.value = value;
  input.dispatchEvent(new Event("input", { bubbles: true }));
}
