// The messages on the screen. What has not changed keeps its nodes, and so its folds, focus and selection.

import { hasContent, hasText, mainReply } from "./conversations.js";
import { byId, element, setChildren } from "./dom.js";
import { imageNode } from "./images.js";
import { markdown } from "./markdown.js";

const MARKS = {
  writing: "unfinished: another tab is still writing it, or was closed",
  limit: "cut at the limit of tokens",
  stopped: "stopped",
  failed: "cut off by an error",
  left: "cut off when the page was closed or reloaded",
};
const FOLLOW_PIXELS = 60;
const box = byId("messages");
let turnViews = new Map();

// A view is {node, update}.
function replyView() {
  const [thought, answer, facts] = [element("div"), element("div"), element("p", [], { className: "facts" })];
  const fold = element("details", [element("summary", ["Reasoning"]), thought], { className: "reasoning" });
  let [content, blocks] = ["", []];
  const update = (reply, isRunning) => {
    fold.hidden = !reply.reasoning;
    if (thought.textContent !== reply.reasoning) thought.textContent = reply.reasoning;
    if (content !== reply.content) {
      content = reply.content;
      blocks = markdown(content).map((node, at) => (blocks[at]?.html === node.outerHTML ? blocks[at] : { node, html: node.outerHTML }));
      setChildren(answer, blocks.map((block) => block.node));
    }
    const mark = isRunning ? null : MARKS[reply.state];
    facts.replaceChildren(reply.facts, reply.facts && mark ? " · " : "", mark ? element("span", [mark], { className: "mark" }) : "");
  };
  return { node: element("div", [fold, answer, facts], { className: "reply" }), update };
}

function questionMark(turn, runningId) {
  if (turn.replies.some((reply) => hasContent(reply) || reply.id === runningId)) return "";
  const state = turn.replies.at(-1)?.state;
  if (state === "writing") return "Not answered: another tab is still waiting, or was closed.";
  return `Not answered${state === "stopped" ? ": stopped" : ""}. Later messages are sent without it.`;
}

function turnView(question) {
  const asked = element("article", [...(question.images ?? []).map(imageNode), question.content], { className: "user" });
  const mark = element("p", [], { className: "mark unanswered" });
  const [summary, answered] = [element("summary"), element("article", [], { className: "assistant" })];
  const fold = element("details", [summary], { className: "earlier" });
  const node = element("section");
  const replyViews = new Map();
  let latest = null;
  const update = (turn, runningId) => {
    latest = [turn, runningId];
    const show = (reply) => {
      if (!replyViews.has(reply.id)) replyViews.set(reply.id, replyView());
      replyViews.get(reply.id).update(reply, reply.id === runningId);
      return replyViews.get(reply.id).node;
    };
    const replies = turn.replies.filter(hasText);
    const main = mainReply({ replies: replies.filter((reply) => reply.id !== runningId) });
    const numEarlier = Math.max(replies.indexOf(main), 0);
    summary.textContent = numEarlier > 1 ? `${numEarlier} earlier answers` : "Earlier answer";
    setChildren(fold, [summary, ...(fold.open ? replies.slice(0, numEarlier).map(show) : [])]);
    setChildren(answered, [...(numEarlier ? [fold] : []), ...replies.slice(numEarlier).map(show)]);
    mark.textContent = questionMark(turn, runningId);
    setChildren(node, [asked, ...(mark.textContent ? [mark] : []), ...(replies.length ? [answered] : [])]);
  };
  fold.addEventListener("toggle", () => update(...latest));
  return { node, update };
}

// `runningId` is the id of the reply that this tab is writing, if any.
export function showTurns(chatId, turns, runningId) {
  const follows = box.scrollHeight - box.scrollTop - box.clientHeight < FOLLOW_PIXELS;
  turnViews = new Map(turns.map((turn) => {
    const key = `${chatId}.${turn.question.id}`;
    const view = turnViews.get(key) ?? turnView(turn.question);
    view.update(turn, runningId);
    return [key, view];
  }));
  setChildren(box, [...turnViews.values()].map((view) => view.node));
  if (follows) scrollToEnd();
}

export function scrollToEnd() {
  box.scrollTop = box.scrollHeight;
}

// A notice or a growing message box takes room from the messages, and must not cover the last of them.
let height = box.clientHeight;
new ResizeObserver(() => {
  box.scrollTop += Math.max(height - box.clientHeight, 0);
  height = box.clientHeight;
}).observe(box);
