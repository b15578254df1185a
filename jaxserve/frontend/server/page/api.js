// The page's calls to its own server. Every failure is an Error whose message is for the reader.

import { LABELS } from "./settings.js";

const MODELS_SECONDS = 5;

export const isRefusal = (error) => [400, 413].includes(error?.status);

function refusalWords({ param, message }) {
  const reason = message
    .replace(`${param}: `, "")
    .replace(" (context_length_exceeded)", "")
    .replace(/\b\w+_\w+\b/g, (name) => LABELS.get(name) ?? name)
    .replace(/\.$/, "");
  const window = message.match(/maximum context length is (\d+)/)?.[1];
  if (window && param === "max_tokens") {
    return `${LABELS.get(param)} is more than this conversation leaves of the model's ${window} tokens. Lower or clear it under Settings.`;
  }
  if (window) return `The prompt is too long for this model, which holds ${window} tokens. Shorten the message, or start a new conversation.`;
  if (/^image \d+: /.test(reason)) return `The server refused an image: ${reason.replace(/^image \d+: /, "")}.`;
  if (LABELS.has(param)) return `The server refused the setting ${LABELS.get(param)}: ${reason}. Change it under Settings.`;
  return `The server refused that: ${reason}.`;
}

function failureWords(status, error, key) {
  const message = typeof error?.message === "string" ? error.message : "";
  if (status === 401 && key) return "The server does not accept this API key. Correct it under Settings.";
  if (status === 401) return "The server wants its API key. Enter it under Settings.";
  if (status === 413) return "The conversation is too large for the server. Shorten the message, or start a new conversation.";
  if (status === 429) return "The server is busy with other requests. Try again in a moment.";
  if (status === 503 && /not ready/.test(message)) return "The model is still loading. This notice goes when it is ready.";
  if (status === 503 && /asleep/.test(message)) return "The model is asleep. Try again when the server's operator has woken it.";
  if (!message) return `The server answered with the status ${status}. Try again in a moment.`;
  return status < 500 ? refusalWords(error) : `The server could not answer: ${message}`;
}

async function call(path, key, options = {}) {
  if (!/^[ -~]*$/.test(key)) {
    throw Object.assign(new Error("The API key has a character that no key has. Correct it under Settings."), { status: 401 });
  }
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached. Is it still running?");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw Object.assign(new Error(failureWords(response.status, body?.error, key)), { status: response.status });
}

function unreadable() {
  throw new Error("The server sent something that this page cannot read.");
}

// The served models, as {id, task, modalities}.
export async function servedModels(key) {
  const response = await call("v1/models", key, { signal: AbortSignal.timeout(1000 * MODELS_SECONDS) });
  return response.json().then((body) => body.data.map(({ id, task, modalities }) => ({ id, task, modalities }))).catch(unreadable);
}

// The server's totals of drafts, [accepted, verified], or null. They cover all of its clients.
export async function draftCounts(key, signal) {
  const text = await call("metrics", key, { signal }).then((response) => response.text()).catch(() => null);
  const total = (name) => [...text.matchAll(`spec_decode_num_${name}_tokens_total\\{.*\\} (\\S+)`)].reduce((sum, match) => sum + Number(match[1]), 0);
  return text && [total("accepted"), total("draft")];
}

function parseChunk(text) {
  try {
    return JSON.parse(text) ?? unreadable();
  } catch {
    return unreadable();
  }
}

export async function* chatChunks(fields, key, signal) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the reply ended.");
    const frames = (rest + value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames.filter((each) => each.startsWith("data: "))) {
      if (frame === "data: [DONE]") return;
      const chunk = parseChunk(frame.slice("data: ".length));
      if (chunk.error) throw new Error(failureWords(Number(chunk.error.code) || 500, chunk.error, key));
      yield chunk;
    }
  }
}
