// The page's calls to its own server. Every failure is an Error whose message is for the reader.

async function call(path, key, options = {}) {
  if (!/^[ -~]*$/.test(key)) throw new Error("The API key has a character that no key has.");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached. Is it still running?");
  });
  if (response.ok) return response;
  if (response.status === 401) throw new Error("The server wants its API key. Enter it under Settings.");
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered with the status ${response.status}.`;
  throw Object.assign(new Error(message), { isRefusal: [400, 413].includes(response.status) });
}

export async function modelName(key) {
  return (await (await call("v1/models", key)).json()).data[0].id;
}

// The server's totals of drafts, [accepted, verified]. They cover all of its clients.
export async function draftCounts(key) {
  const text = await call("metrics", key).then((response) => response.text()).catch(() => "");
  const total = (name) => Number(text.match(`spec_decode_num_${name}_tokens_total\\{.*\\} (\\S+)`)?.[1] ?? 0);
  return [total("accepted"), total("draft")];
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
      const chunk = JSON.parse(frame.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
