// The first stored format, which has one key for a whole conversation and one for all settings.
//
// It is converted as it is read, and new messages are stored beside it. A copy might not fit into
// a storage that is nearly full.

import { namesUnder, read, remove, write } from "./storage.js";

const CHAT = "jaxserve.chat.";
const SETTINGS = "jaxserve.settings";
const STOPPED = /( · )?stopped$/;

export const chatIds = () => namesUnder(CHAT);
export const openChatId = () => read("jaxserve.open")?.slice?.(CHAT.length);
export const removeChat = (chatId) => remove(CHAT + chatId);
export const setting = (name) => read(SETTINGS)?.[name];

// Removes an old setting, so that an API key which was replaced or cleared does not stay behind.
export function removeSetting(name) {
  const { [name]: value, ...others } = read(SETTINGS) ?? {};
  if (value !== undefined) write(SETTINGS, others);
}

// Returns the conversation's messages in today's format, with ids that sort before any new one.
export function messages(chatId) {
  const stored = read(CHAT + chatId)?.messages;
  let questionId = null;
  return (Array.isArray(stored) ? stored : []).filter(Boolean).map(({ role, content, reasoning = "", facts = "" }, index) => {
    const id = String(index).padStart(13, "0");
    if (role === "user") return { id: (questionId = id), role, content };
    const state = STOPPED.test(facts) ? "stopped" : content || reasoning ? "whole" : "failed";
    return { id, role, questionId, content, reasoning, facts: facts.replace(STOPPED, ""), state };
  });
}
