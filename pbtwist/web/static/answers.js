// The latest answer to each question that the page is showing.
//
// A view gets data only through `ask`, and an answer is filed under its question. So whatever
// fails or comes late, a view can't show the answer to one question under the title of another.

import { NeedsToken, now } from "./api.js";

const LONGEST_PAUSE_MS = 30_000;
const asked = new Map();
let onAnswer;

// Returns {value, error, at, isLoading} for `load(question, signal)`, which is called if need be. `question` must hold, as
// JSON, all that the answer depends on. After a failed refresh there is both an `error` and the `value` from the time `at`.
// While the page is live, or if it `ignoresPause`, the question is asked again after `every` milliseconds.
//
// `detail`, which `load` gets as a third argument, is for what leaves the old answer true, such as a greater number of
// rows. When it changes, the old answer stays until the new one comes.
export function ask(load, question = null, { every = 2000, detail, ignoresPause } = {}) {
  const key = `${load.name} ${JSON.stringify(question)}`;
  const entry = asked.get(key) ?? { load, question, latest: {} };
  const isNew = !asked.has(key) || JSON.stringify(detail) !== JSON.stringify(entry.detail);
  asked.set(key, Object.assign(entry, { every, detail, ignoresPause, isShown: true }));
  if (isNew) start(entry);
  return entry.latest;
}

async function start(entry) {
  entry.loading?.abort();
  const { signal } = (entry.loading = new AbortController());
  entry.latest = { ...entry.latest, isLoading: true };
  const began = performance.now(), at = now();
  const outcome = await (async () => entry.load(entry.question, signal, entry.detail))().then(
    (value) => ({ value, at, error: undefined }), (error) => ({ error }));
  if (signal.aborted) return;
  entry.latest = { ...entry.latest, ...outcome, isLoading: false };
  // A slow question is asked seldom, so that an open tab takes little from the collector.
  const pause = outcome.error ? 0 : Math.min(LONGEST_PAUSE_MS, 5 * (performance.now() - began));
  entry.due = performance.now() + Math.max(entry.every, pause);
  onAnswer();
}

export function whenAnswered(callback) {
  onAnswer = callback;
}

// Runs `draw`, and forgets the questions that it no longer asks. The collector stops a query whose client has gone.
export function keepingOnlyAsked(draw) {
  for (const entry of asked.values()) entry.isShown = false;
  const drawn = draw();
  for (const [key, entry] of asked) {
    if (entry.isShown) continue;
    entry.loading.abort();
    asked.delete(key);
  }
  return drawn;
}

// A paused page still tries again what has failed.
export function refreshDue({ isLive, isSelecting }) {
  for (const entry of asked.values()) {
    const isWanted = entry.latest.error || (!isSelecting && (isLive || entry.ignoresPause));
    if (isWanted && !entry.latest.isLoading && entry.due <= performance.now()) start(entry);
  }
}

// Asks again at once, by default everything. `which` is given each {load, latest, every}.
export function askAgain(which = () => true) {
  for (const entry of asked.values()) if (which(entry)) start(entry);
}

export const tokenError = () => [...asked.values()].map(({ latest }) => latest.error).find((error) => error instanceof NeedsToken);
