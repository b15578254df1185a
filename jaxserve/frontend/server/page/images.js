// Images, as data URLs by their ids. They lie in IndexedDB, since a few would fill the local storage.

import { element } from "./dom.js";
import { PREFIX, newId } from "./storage.js";

const STORE = "images";
const SENT_AS_IS = ["image/png", "image/jpeg", "image/webp"];
const [MAX_SIDE, MAX_BYTES, JPEG_QUALITY] = [2048, 2_000_000, 0.9];
const unsaved = new Map();

const resultOf = (request) => new Promise((resolve, reject) => Object.assign(request, { onsuccess: () => resolve(request.result), onerror: () => reject(request.error) }));

async function openDatabase() {
  const request = indexedDB.open(PREFIX + STORE);
  request.onupgradeneeded = () => request.result.createObjectStore(STORE);
  return resultOf(request);
}

const database = openDatabase().catch(() => null);

// Resolves once the action is committed, and is rejected if the storage is full or blocked.
async function inStore(mode, action) {
  const transaction = (await database).transaction(STORE, mode);
  const request = action(transaction.objectStore(STORE));
  return new Promise((resolve, reject) => Object.assign(transaction, { oncomplete: () => resolve(request.result), onabort: reject }));
}

// A large image, or one of a kind that the server does not take, becomes a JPEG.
async function dataUrlOf(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(MAX_SIDE / Math.max(bitmap.width, bitmap.height), 1);
  if (scale === 1 && file.size <= MAX_BYTES && SENT_AS_IS.includes(file.type)) {
    const reader = new FileReader();
    reader.readAsDataURL(file);
    return new Promise((resolve, reject) => Object.assign(reader, { onload: () => resolve(reader.result), onerror: reject }));
  }
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", [], { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", JPEG_QUALITY);
}

// Returns the image's id, and whether it outlasts this tab. It is rejected if the file is no image.
export async function keepImage(file) {
  const [id, url] = [newId(), await dataUrlOf(file)];
  await inStore("readwrite", (store) => store.put(url, id)).catch(() => unsaved.set(id, url));
  return { id, isSaved: !unsaved.has(id) };
}

export const imageUrl = async (id) => unsaved.get(id) ?? inStore("readonly", (store) => store.get(id)).catch(() => undefined);
export const imageIds = () => inStore("readonly", (store) => store.getAllKeys()).catch(() => []);

export function removeImage(id) {
  unsaved.delete(id);
  inStore("readwrite", (store) => store.delete(id)).catch(() => null);
}

export function imageNode(id) {
  const node = element("img", [], { alt: "An attached image" });
  imageUrl(id).then((url) => Object.assign(node, url ? { src: url } : { alt: "An image that is no longer stored" }));
  return node;
}

// Turns a message with the ids of images into one of the API.
export async function withImages({ role, content, images = [] }) {
  if (!images.length) return { role, content };
  const urls = await Promise.all(images.map(imageUrl));
  const parts = urls.map((url) => (url ? { type: "image_url", image_url: { url } } : { type: "text", text: "[An image is missing here.]" }));
  return { role, content: content ? [...parts, { type: "text", text: content }] : parts };
}
