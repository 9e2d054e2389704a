// What the browser remembers. Where it blocks storage, values last until the page is left.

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
  inMemory.set(name, value);
  try {
    const key = `foredraft.${name}`;
    for (const storage of [localStorage, sessionStorage]) storage.removeItem(key);
    if (value) (lasting ? localStorage : sessionStorage).setItem(key, value);
  } catch {
    // The copy in memory serves.
  }
}
