// The chat page. Each conversation has a key of its own in localStorage, so tabs can share it.

import { chatChunks, draftCounts, modelName } from "./api.js";
import { element, markdown } from "./markdown.js";

const SAMPLING = ["temperature", "top_p", "top_k", "max_tokens", "seed"];
const CHAT = "jaxserve.chat.";
const byId = (id) => document.getElementById(id);
const settings = byId("settings").querySelector("form").elements;
const fresh = () => ({ key: CHAT + Date.now(), messages: [] });
let chat = recalled(recalled("jaxserve.open")) ?? fresh();
let running = null; // the AbortController of the reply that is being written

function recalled(key) {
  try {
    return JSON.parse(localStorage.getItem(key));
  } catch {
    return null;
  }
}

function remember(key, value) {
  try {
    localStorage.setItem(key, JSON.stringify(value));
  } catch {
    showError("This browser has no room to keep that. Delete an old conversation.");
  }
}

function save() {
  if (chat.messages.length) remember(chat.key, chat);
  remember("jaxserve.open", chat.key);
}

function showError(text) {
  Object.assign(byId("error"), { textContent: text, hidden: !text });
}

// -> the message's node, and a function that brings it up to date.
function view(message) {
  const node = element("article", [], { className: message.role });
  if (message.role === "user") return [node, () => node.replaceChildren(message.content)];
  const [thought, answer, facts] = [element("div"), element("div"), element("p", [], { className: "facts" })];
  const fold = element("details", [element("summary", ["Reasoning"]), thought]);
  node.append(fold, answer, facts);
  return [node, () => {
    fold.hidden = !message.reasoning;
    thought.textContent = message.reasoning;
    answer.replaceChildren(...markdown(message.content));
    facts.textContent = message.facts;
  }];
}

function showControls() {
  const keys = [...new Set([chat.key, ...Object.keys(localStorage)])].filter((key) => key.startsWith(CHAT));
  const title = (key) => (key === chat.key ? chat : recalled(key))?.messages[0]?.content.slice(0, 40) ?? "New conversation";
  byId("conversations").replaceChildren(...keys.sort().reverse().map((key) => new Option(title(key), key, false, key === chat.key)));
  for (const id of ["conversations", "new", "delete"]) byId(id).disabled = Boolean(running);
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  byId("retry").hidden = Boolean(running) || !chat.messages.length;
}

// -> the function that brings the last message up to date.
function showChat() {
  const views = chat.messages.map(view);
  views.forEach(([, update]) => update());
  byId("messages").replaceChildren(...views.map(([node]) => node));
  byId("messages").scrollTop = byId("messages").scrollHeight;
  showControls();
  return views.at(-1)?.[1];
}

function open(other) {
  chat = other;
  showError("");
  save();
  showChat();
}

function requestFields() {
  const system = settings.system.value.trim() ? [{ role: "system", content: settings.system.value }] : [];
  const said = chat.messages.filter((message) => message.content).map(({ role, content }) => ({ role, content }));
  const given = SAMPLING.filter((name) => settings[name].value).map((name) => [name, Number(settings[name].value)]);
  return { messages: [...system, ...said], ...Object.fromEntries(given) };
}

async function readReply(reply, fields, key, redraw) {
  let first = null; // the time and the count of tokens at the first chunk
  for await (const { choices, usage } of chatChunks(fields, key, running.signal)) {
    const count = usage.completion_tokens;
    first ??= { time: performance.now(), count };
    reply.reasoning += choices[0]?.delta.reasoning_content ?? "";
    reply.content += choices[0]?.delta.content ?? "";
    if (!choices.length) continue;
    const rate = (1000 * (count - first.count)) / Math.max(performance.now() - first.time, 1);
    reply.facts = `${count} tokens${rate ? ` · ${rate.toFixed(1)} tokens a second` : ""}`;
    if (choices[0].finish_reason === "length") reply.facts += " · cut at the limit of tokens";
    redraw();
  }
}

// A refused message goes back to the box, or it would spoil every later request too.
function takeBack() {
  const [said] = chat.messages.splice(-2);
  byId("draft").value = [said.content, byId("draft").value].filter(Boolean).join("\n");
  if (!chat.messages.length) localStorage.removeItem(chat.key);
  showChat();
}

async function answer() {
  const [fields, key, box] = [requestFields(), settings.key.value.trim(), byId("messages")];
  const reply = { role: "assistant", content: "", reasoning: "", facts: "" };
  chat.messages.push(reply);
  running = new AbortController();
  showError("");
  save();
  byId("status").textContent = "Writing…";
  byId("draft").focus();
  const update = showChat();
  let frame = 0;
  const redraw = () => {
    frame ||= requestAnimationFrame(() => {
      const follows = box.scrollHeight - box.scrollTop - box.clientHeight < 60;
      frame = 0;
      update();
      if (follows) box.scrollTop = box.scrollHeight;
    });
  };
  try {
    const before = await draftCounts(key);
    await readReply(reply, fields, key, redraw);
    const [accepted, drafted] = (await draftCounts(key)).map((total, at) => total - before[at]);
    if (drafted > 0) reply.facts += ` · ${Math.round((100 * accepted) / drafted)}% of drafts accepted`;
  } catch (error) {
    if (running.signal.aborted) reply.facts = [reply.facts, "stopped"].filter(Boolean).join(" · ");
    else showError(error.message);
    if (error.isRefusal) takeBack();
  }
  running = null;
  byId("status").textContent = "";
  save();
  redraw();
  showControls();
}

async function showModel() {
  try {
    byId("model").textContent = await modelName(settings.key.value.trim());
    showError("");
  } catch (error) {
    showError(error.message);
  }
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running || !byId("draft").value.trim()) return;
  chat.messages.push({ role: "user", content: byId("draft").value });
  byId("draft").value = "";
  answer();
});
byId("draft").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});
addEventListener("keydown", (event) => event.key === "Escape" && !byId("settings").open && running?.abort());
addEventListener("pagehide", () => running && save());
byId("stop").addEventListener("click", () => {
  running?.abort();
  byId("draft").focus();
});
byId("retry").addEventListener("click", () => {
  if (chat.messages.at(-1).role === "assistant") chat.messages.pop();
  answer();
});
byId("new").addEventListener("click", () => {
  open(fresh());
  byId("draft").focus();
});
byId("delete").addEventListener("click", () => {
  if (chat.messages.length && !confirm("Delete this conversation?")) return;
  localStorage.removeItem(chat.key);
  open(fresh());
});
byId("conversations").addEventListener("change", (event) => open(recalled(event.target.value) ?? fresh()));
byId("open-settings").addEventListener("click", () => byId("settings").showModal());
byId("settings").addEventListener("input", () => {
  remember("jaxserve.settings", Object.fromEntries(new FormData(byId("settings").querySelector("form"))));
});
byId("settings").addEventListener("close", showModel);

for (const [name, value] of Object.entries(recalled("jaxserve.settings") ?? {})) {
  if (settings[name]) settings[name].value = value;
}
showChat();
showModel();
