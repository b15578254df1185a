// JSON values in the browser's storage. What the browser has no room for is held in memory until it has.
//
// Tabs share localStorage and cannot lock it, so a value that two tabs read, change and write back
// would lose one tab's change. Hence every message, setting and draft has a key of its own.

export const PREFIX = "jaxserve.v2."; // the format's version; format1.js reads the one before it
const unsaved = new Map();

// Even naming localStorage throws in a browser that blocks it.
function attempt(action) {
  try {
    return action();
  } catch {
    return null;
  }
}

export const read = (key) => attempt(() => JSON.parse(unsaved.get(key) ?? localStorage.getItem(key)));
export const hasUnsaved = () => unsaved.size > 0;

// Returns what follows the prefix in each key that starts with it, sorted.
export function namesUnder(prefix) {
  const keys = new Set([...(attempt(() => Object.keys(localStorage)) ?? []), ...unsaved.keys()]);
  return [...keys].filter((key) => key.startsWith(prefix)).map((key) => key.slice(prefix.length)).sort();
}

export function flush() {
  for (const [key, text] of unsaved) {
    attempt(() => {
      localStorage.setItem(key, text);
      unsaved.delete(key);
    });
  }
  dispatchEvent(new Event("flushed"));
}

export function write(key, value) {
  unsaved.set(key, JSON.stringify(value));
  flush();
}

export function remove(key) {
  unsaved.delete(key);
  attempt(() => localStorage.removeItem(key));
  flush();
}

// What only this tab sees. It outlasts a reload.
export const readForTab = (name) => attempt(() => JSON.parse(sessionStorage.getItem(PREFIX + name)));
export const writeForTab = (name, value) => attempt(() => sessionStorage.setItem(PREFIX + name, JSON.stringify(value)));

// Ids sort by time, and after `previous` even if the clock was set back. Two tabs never make the same.
export function newId(previous = "0") {
  const time = Math.max(Date.now(), parseInt(previous) + 1);
  return `${String(time).padStart(13, "0")}-${crypto.getRandomValues(new Uint32Array(1))[0].toString(36)}`;
}
