// Stored conversations. A message is written only by the tab that made it, and never replaces another.
//
// A question is {id, role, content}, and may have the ids of `images`. A reply also has {questionId,
// reasoning, facts, state}, where the state is "writing", "whole", "limit", "stopped", "failed" or "left".
// A turn is {question, replies}.

import * as format1 from "./format1.js";
import { PREFIX, namesUnder, newId, read, readForTab, remove, write, writeForTab } from "./storage.js";

const MESSAGE = `${PREFIX}message.`;
const LAST_OPEN = `${PREFIX}open`;
const keyOf = (chatId, id = "") => `${MESSAGE}${chatId}.${id}`;
const isMessage = (value) => typeof value?.content === "string" && typeof value.id === "string";
const isQuestion = (value) => isMessage(value) && value.role === "user";

export const keepMessage = (chatId, message) => write(keyOf(chatId, message.id), message);
export const removeMessage = (chatId, message) => remove(keyOf(chatId, message.id));
export const hasContent = (reply) => /\S/.test(reply?.content ?? "");
export const hasText = (reply) => hasContent(reply) || Boolean(reply.reasoning);
const isAnswer = (reply) => hasContent(reply) && ["whole", "limit"].includes(reply.state);

function messagesOf(chatId) {
  const stored = namesUnder(keyOf(chatId)).map((id) => read(keyOf(chatId, id)));
  return [...format1.messages(chatId), ...stored].filter(isMessage);
}

export const nextMessageId = (chatId) => newId(messagesOf(chatId).at(-1)?.id);

export function turnsOf(chatId) {
  const turns = new Map();
  for (const message of messagesOf(chatId)) {
    if (isQuestion(message)) turns.set(message.id, { question: message, replies: [] });
    else turns.get(message.questionId)?.replies.push(message);
  }
  return [...turns.values()];
}

// Returns [id, first question] of each conversation, the newest first.
export function titles() {
  const titles = new Map();
  const offer = (chatId, message) => isQuestion(message) && titles.set(chatId, message.content.trim() ? message.content : "An image");
  for (const chatId of format1.chatIds()) offer(chatId, format1.messages(chatId).find(isQuestion));
  for (const name of namesUnder(MESSAGE)) {
    const [chatId] = name.split(".");
    if (!titles.has(chatId)) offer(chatId, read(MESSAGE + name));
  }
  return [...titles].sort(([one], [other]) => (one < other ? 1 : -1));
}

export const sentImages = () => namesUnder(MESSAGE).flatMap((name) => read(MESSAGE + name)?.images ?? []);

export function removeChat(chatId) {
  for (const id of namesUnder(keyOf(chatId))) remove(keyOf(chatId, id));
  format1.removeChat(chatId);
}

// A reloaded tab returns to its own conversation, and a new tab opens the one that was used last.
export function openChatId() {
  const chatId = readForTab("open") ?? read(LAST_OPEN) ?? format1.openChatId();
  return chatId && turnsOf(chatId).length ? chatId : newId();
}

export function keepOpenChatId(chatId) {
  writeForTab("open", chatId);
  if (turnsOf(chatId).length) write(LAST_OPEN, chatId);
}

// The reply that stands for a turn. One that broke off never displaces one that was finished.
export function mainReply({ replies }) {
  return replies.findLast(isAnswer) ?? replies.findLast(hasContent) ?? replies.findLast(hasText);
}

const wordsOf = ({ content, images = [] }) => JSON.stringify([content.trim(), images]);
export const repeats = (turn, question) => wordsOf(turn.question) === wordsOf(question) && !turn.replies.some(isAnswer);

// Returns the messages that ask the last turn's question. Earlier questions are left out if they got no
// text in reply, or if their reply broke off and they were asked again.
export function promptOf(turns) {
  const earlier = turns.slice(0, -1).filter((turn, index) => {
    return hasContent(mainReply(turn)) && !turns.slice(index + 1).some((later) => repeats(turn, later.question));
  });
  return [...earlier.flatMap((turn) => [turn.question, mainReply(turn)]), turns.at(-1).question];
}
