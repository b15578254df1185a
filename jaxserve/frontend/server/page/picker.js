// The list of the server's models. Those that cannot chat are shown, and cannot be picked.

import { byId } from "./dom.js";
import { PREFIX, read, write } from "./storage.js";

const SETTING = `${PREFIX}setting.model`;
const TASKS = new Map([["embed", "embeddings"], ["score", "reranking"], ["decide", "decisions"]]);
const list = byId("model");
let withImages = [];
const usual = () => [...list.options].find((option) => !option.disabled) ?? list.options[0];

// Selects the stored choice, or the server's usual model if it does not serve that one now.
export function showChoice() {
  const chosen = [...list.options].find((option) => !option.disabled && option.value === read(SETTING));
  list.value = (chosen ?? usual())?.value ?? "";
  byId("attach").hidden = !takesImages();
}

export const takesImages = () => withImages.includes(list.value);

export function showModels(models) {
  withImages = models.filter(({ modalities }) => modalities?.includes("image")).map(({ id }) => id);
  const options = models.map(({ id, task }) =>
    Object.assign(new Option(TASKS.has(task) ? `${id} (${TASKS.get(task)})` : id, id), { disabled: TASKS.has(task) }),
  );
  if (list.length !== options.length || options.some((option, at) => !option.isEqualNode(list[at]))) list.replaceChildren(...options);
  showChoice();
}

// The usual model goes unnamed, so that a page which is open during a swap follows it.
export const modelField = () => (list.value && list.value !== usual().value ? { model: list.value } : {});

list.addEventListener("change", () => {
  write(SETTING, list.value);
  showChoice();
});
