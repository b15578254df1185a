// The images that wait beside the message box: attached, pasted or dropped. A reloaded tab gets its own back.

import { sentImages } from "./conversations.js";
import { byId, element } from "./dom.js";
import { imageIds, imageNode, keepImage, removeImage } from "./images.js";
import { showFailure } from "./notices.js";
import { takesImages } from "./picker.js";
import { readForTab, writeForTab } from "./storage.js";

const UNSENT_DAYS = 7; // after which an image is taken to be left by a closed tab
let ids = [];
let reading = Promise.resolve();

export const attached = () => ids;
export const whenAttached = () => reading;

export function setAttached(wanted) {
  writeForTab("images", (ids = wanted));
  byId("attached").replaceChildren(...ids.map((id) => {
    const button = element("button", [imageNode(id)], { type: "button", title: "Remove this image", ariaLabel: "Remove this image" });
    button.addEventListener("click", () => {
      setAttached(ids.filter((other) => other !== id));
      removeUnused([id]);
      byId("draft").focus();
    });
    return button;
  }));
}

export function removeUnused(candidates) {
  const used = new Set([...sentImages(), ...ids]);
  candidates.filter((id) => !used.has(id)).forEach(removeImage);
}

function attach(files) {
  if (!takesImages()) return showFailure("This model does not read images.");
  showFailure("");
  for (const file of files) {
    reading = reading.then(() => keepImage(file)).then(({ id, isSaved }) => {
      setAttached([...ids, id]);
      if (!isSaved) showFailure("This browser's storage is full or blocked, so the image lasts only while this tab is open.");
    }, () => showFailure(`${file.name} is not an image that this browser can read.`));
  }
}

const hasFiles = (event) => event.dataTransfer.types.includes("Files");

byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  attach([...target.files]);
  target.value = "";
  byId("draft").focus();
});
// Office programs copy a picture of the text beside the text itself, which is what is meant.
byId("draft").addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach([...files]);
});
addEventListener("dragover", (event) => hasFiles(event) && event.preventDefault());
addEventListener("drop", (event) => {
  if (!hasFiles(event)) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
});

setAttached(readForTab("images") ?? []);
imageIds().then((all) => removeUnused(all.filter((id) => parseInt(id) < Date.now() - UNSENT_DAYS * 86_400_000)));
