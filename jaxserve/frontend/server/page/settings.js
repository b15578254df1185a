// The settings form. Each field is stored by itself, so a tab writes only what was changed in it.

import { byId } from "./dom.js";
import * as format1 from "./format1.js";
import { PREFIX, hasUnsaved, read, write } from "./storage.js";

const SETTING = `${PREFIX}setting.`;
const form = byId("settings").querySelector("form");
const fields = [...form.elements].filter((field) => field.name);
const numbers = fields.filter((field) => field.type === "number");
const shown = new Map(); // the stored value that each field was last given

export const apiKey = () => form.elements.key.value.trim();

// The form's label for each of the API's field names.
export const LABELS = new Map(numbers.map((field) => [field.name, field.labels[0].textContent.trim()]));

function problemOf(field) {
  const { badInput, rangeOverflow, rangeUnderflow } = field.validity;
  const isInexact = field.step !== "any" && field.value && !Number.isSafeInteger(Number(field.value));
  const isWrong = badInput || rangeOverflow || rangeUnderflow || isInexact;
  return isWrong ? `${LABELS.get(field.name)} must be ${field.dataset.wanted}.` : "";
}

// Returns what is wrong with the settings, or "".
export function settingsProblem() {
  const problems = numbers.map(problemOf).filter(Boolean);
  return problems.length ? `${problems.join(" ")} Change that under Settings.` : "";
}

export function requestFields(messages) {
  const system = form.elements.system.value;
  const filled = numbers.filter((field) => field.value).map((field) => [field.name, Number(field.value)]);
  return { messages: system.trim() ? [{ role: "system", content: system }, ...messages] : messages, ...Object.fromEntries(filled) };
}

export function loadSettings() {
  for (const field of fields) {
    const value = read(SETTING + field.name) ?? format1.setting(field.name) ?? "";
    if (value !== shown.get(field)) field.value = value;
    shown.set(field, value);
  }
  for (const field of numbers) field.setCustomValidity(problemOf(field));
}

form.addEventListener("input", ({ target: field }) => {
  shown.set(field, field.value);
  write(SETTING + field.name, field.value);
  if (!hasUnsaved()) format1.removeSetting(field.name);
  loadSettings();
});
