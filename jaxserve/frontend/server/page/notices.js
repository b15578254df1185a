// What the page says about failures, and the watch on the server that ends them.

import { isRefusal, servedModels } from "./api.js";
import { byId } from "./dom.js";
import { showModels } from "./picker.js";
import { apiKey } from "./settings.js";
import { hasUnsaved } from "./storage.js";

const RECHECK_SECONDS = 1;
let failure = ""; // of the last thing that the reader tried
let endsWithServerProblem = false;
let serverProblem = "";
let [numChecks, timer] = [0, 0];

function show() {
  const text = endsWithServerProblem ? serverProblem || failure : failure || serverProblem;
  if (byId("error").textContent !== text) Object.assign(byId("error"), { textContent: text, hidden: !text });
}

export function showFailure(text) {
  [failure, endsWithServerProblem] = [text, false];
  show();
}

// An error that the server's state explains goes when the server is well again. A refusal stays.
export function showError(error) {
  [failure, endsWithServerProblem] = [error.message, !isRefusal(error)];
  show();
}

// Shows the server's models, or why there are none. It asks again until the server is up.
export async function checkServer() {
  const number = ++numChecks;
  clearTimeout(timer);
  const [models, error] = await servedModels(apiKey()).then((list) => [list, null], (reason) => [null, reason]);
  if (number !== numChecks) return;
  if (models) showModels(models);
  if (!error && serverProblem && endsWithServerProblem) failure = "";
  serverProblem = error?.message ?? "";
  show();
  if (error && error.status !== 401) timer = setTimeout(checkServer, 1000 * RECHECK_SECONDS);
}

addEventListener("flushed", () => (byId("unsaved").hidden = !hasUnsaved()));
addEventListener("beforeunload", (event) => hasUnsaved() && event.preventDefault());
