// The text in the message box. A reloaded tab gets its own back, and a new tab the newest that any tab left.

import { byId } from "./dom.js";
import { PREFIX, namesUnder, newId, read, readForTab, remove, write, writeForTab } from "./storage.js";

const DRAFT = `${PREFIX}draft.`;
const box = byId("draft");
// A key is never written twice, so removing one cannot take what another tab has typed since.
let { id, text } = readForTab("draft") ?? { id: namesUnder(DRAFT).at(-1) };
let isOwn = text !== undefined;

export function setDraft(value) {
  if (box.value !== value) box.value = value;
  if (id) remove(DRAFT + id);
  [id, text, isOwn] = [value ? newId() : null, value, true];
  if (id) write(DRAFT + id, text);
  writeForTab("draft", { id, text });
}

// Another tab may have started from this tab's text and replaced it.
export function keepDraft() {
  if (isOwn && text && read(DRAFT + id) === null) setDraft(text);
}

box.addEventListener("input", () => setDraft(box.value));
if (box.value) {
  id = null; // it was typed before this script ran, so the stored text waits for the next tab
  setDraft(box.value);
} else {
  box.value = text ?? read(DRAFT + id) ?? "";
}
