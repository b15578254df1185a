// The chat page: what its buttons do. The screen is drawn from the storage, which all tabs share.

import { chatChunks, draftCounts, isRefusal } from "./api.js";
import { attached, removeUnused, setAttached, whenAttached } from "./attachments.js";
import * as chats from "./conversations.js";
import { byId } from "./dom.js";
import { keepDraft, setDraft } from "./draft.js";
import { withImages } from "./images.js";
import { checkServer, showError, showFailure } from "./notices.js";
import { modelField, showChoice } from "./picker.js";
import { apiKey, loadSettings, requestFields, settingsProblem } from "./settings.js";
import { flush, newId } from "./storage.js";
import { scrollToEnd, showTurns } from "./transcript.js";

const SAVE_SECONDS = 0.25; // the most that a crash of the browser takes from a reply
const TITLE_CHARACTERS = 40;
const NO_ROOM = "The model reached the limit of tokens before it answered. Raise Most tokens under Settings, or start a new conversation.";
let chatId = null;
let turns = [];
let running = null; // {reply, controller} while this tab writes a reply
let metrics = new AbortController();

function showControls() {
  const titles = [...(turns.length ? [] : [[chatId, "New conversation"]]), ...chats.titles()];
  const options = titles.map(([id, title]) => new Option(title.slice(0, TITLE_CHARACTERS), id));
  const list = byId("conversations");
  if (list.length !== options.length || options.some((option, at) => !option.isEqualNode(list[at]))) list.replaceChildren(...options);
  list.value = chatId;
  for (const id of ["conversations", "new", "delete", "send"]) byId(id).disabled = Boolean(running);
  byId("stop").disabled = !running;
  byId("retry").disabled = Boolean(running) || !turns.length;
  byId("status").textContent = running ? "Writing…" : "";
}

function showMessages() {
  const newest = (reply) => (reply.id === running?.reply.id ? running.reply : reply);
  showTurns(chatId, turns.map((turn) => ({ ...turn, replies: turn.replies.map(newest) })), running?.reply.id);
}

function refresh() {
  turns = chats.turnsOf(chatId);
  showMessages();
  showControls();
}

function open(id) {
  chatId = id;
  chats.keepOpenChatId(id);
  showFailure("");
  refresh();
  scrollToEnd();
}

// Stores a reply and returns true, unless its question is gone: another tab may have deleted the conversation.
function keepReply(id, reply) {
  const isWanted = chats.turnsOf(id).some((turn) => turn.question.id === reply.questionId);
  (isWanted ? chats.keepMessage : chats.removeMessage)(id, reply);
  return isWanted;
}

function finish(state) {
  if (!running) return;
  const { reply, controller } = running;
  running = null;
  controller.abort();
  keepReply(chatId, Object.assign(reply, { state }));
  refresh();
}

// Streams the reply, and returns the state in which it ended.
async function readReply(run, prompt, key) {
  const { reply, controller } = run;
  const fields = { ...modelField(), ...requestFields(await Promise.all(prompt.map(withImages))) };
  let first = null; // the time and the count of tokens at the first chunk
  let [state, frame, timer] = ["whole", 0, 0];
  for await (const { choices, usage } of chatChunks(fields, key, controller.signal)) {
    if (running !== run) break;
    if (!choices?.length) continue;
    const [{ delta, finish_reason: reason }, count] = [choices[0], usage?.completion_tokens ?? 0];
    first ??= { time: performance.now(), count };
    const rate = (1000 * (count - first.count)) / Math.max(performance.now() - first.time, 1);
    reply.reasoning += delta?.reasoning_content ?? "";
    reply.content += delta?.content ?? "";
    reply.facts = `${count} token${count === 1 ? "" : "s"}${rate ? ` · ${rate.toFixed(1)} tokens a second` : ""}`;
    if (reason === "length") state = "limit";
    frame ||= requestAnimationFrame(() => {
      frame = 0;
      showMessages();
    });
    timer ||= setTimeout(() => {
      timer = 0;
      if (running === run && !keepReply(chatId, reply)) finish("stopped");
    }, 1000 * SAVE_SECONDS);
  }
  return state;
}

// Nothing waits for /metrics. The share is added to the finished reply if both counts come.
async function addDraftShare(id, reply, countsBefore, countDrafts) {
  const before = await countsBefore;
  const after = before && (await countDrafts());
  if (!after || after[1] <= before[1]) return;
  reply.facts += ` · ${Math.round((100 * (after[0] - before[0])) / (after[1] - before[1]))}% of drafts accepted`;
  keepReply(id, reply);
  refresh();
}

// Writes one more reply to the last question, and returns the error that ended it, if one did.
async function answer() {
  const [id, key, { question }] = [chatId, apiKey(), turns.at(-1)];
  const prompt = chats.promptOf(turns);
  const reply = { id: chats.nextMessageId(id), role: "assistant", questionId: question.id, content: "", reasoning: "", facts: "", state: "writing" };
  const run = (running = { reply, controller: new AbortController() });
  keepReply(id, reply);
  open(id);
  byId("draft").focus();
  metrics.abort(); // or calls that hang would use up the browser's few connections
  const { signal } = (metrics = new AbortController());
  const countDrafts = () => draftCounts(key, signal);
  const countsBefore = countDrafts();
  const outcome = await readReply(run, prompt, key).then((state) => ({ state }), (error) => ({ state: "failed", error }));
  if (running !== run) return null;
  finish(outcome.state);
  if (outcome.error) showError(outcome.error);
  else if (!chats.hasContent(reply)) showFailure(outcome.state === "limit" ? NO_ROOM : "The model's reply was empty.");
  else addDraftShare(id, reply, countsBefore, countDrafts);
  checkServer();
  return outcome.error;
}

// Returns whether a reply can be asked for. It first reads what other tabs have stored.
function prepare() {
  if (running) return false;
  followOtherTabs();
  showFailure(settingsProblem());
  return !settingsProblem();
}

// A refused question goes back to the box to be edited, unless the box holds something else by now.
function takeBack(question) {
  const turn = turns.find((each) => each.question.id === question.id);
  if (!turn || byId("draft").value || attached().length || turn.replies.some((reply) => chats.hasText(reply) || reply.state === "writing")) return;
  setDraft(question.content);
  setAttached(question.images ?? []);
  for (const message of [question, ...turn.replies]) chats.removeMessage(chatId, message);
  refresh();
}

async function send() {
  await whenAttached();
  const [content, images] = [byId("draft").value, attached()];
  if (!(content.trim() || images.length) || !prepare()) return;
  const question = { id: chats.nextMessageId(chatId), role: "user", content, ...(images.length && { images }) };
  if (!(turns.length && chats.repeats(turns.at(-1), question))) chats.keepMessage(chatId, question);
  setDraft("");
  setAttached([]);
  turns = chats.turnsOf(chatId);
  if (isRefusal(await answer())) takeBack(question);
}

function followOtherTabs() {
  const [key, problem] = [apiKey(), settingsProblem()];
  flush();
  loadSettings();
  showChoice();
  keepDraft();
  if (problem !== settingsProblem()) showFailure(settingsProblem());
  if (key !== apiKey()) checkServer();
  if (turns.length && !chats.turnsOf(chatId).length) {
    finish("stopped");
    open(newId());
  }
  refresh();
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
byId("draft").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
byId("stop").addEventListener("click", () => {
  finish("stopped");
  byId("draft").focus();
});
byId("retry").addEventListener("click", () => prepare() && turns.length && answer());
byId("new").addEventListener("click", () => {
  open(newId());
  byId("draft").focus();
});
byId("delete").addEventListener("click", () => {
  if (!turns.length || !confirm("Delete this conversation?")) return;
  chats.removeChat(chatId);
  removeUnused(turns.flatMap(({ question }) => question.images ?? []));
  open(newId());
});
byId("conversations").addEventListener("change", (event) => open(event.target.value));
byId("open-settings").addEventListener("click", () => byId("settings").showModal());
byId("settings").addEventListener("close", () => {
  showFailure(settingsProblem());
  checkServer();
});
addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && !byId("settings").open && finish("stopped"));
addEventListener("storage", followOtherTabs);
addEventListener("pageshow", (event) => event.persisted && followOtherTabs());
addEventListener("pagehide", () => finish("left"));

loadSettings();
keepDraft();
open(chats.openChatId());
checkServer();
