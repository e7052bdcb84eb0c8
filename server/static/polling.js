// Keeps a page up to date. Event streams would not do: over plain HTTP, a browser's tabs share six connections.

import { patch } from "./dom.js";

const PAUSE_MS = 1500;

/** Runs `refresh` now, and then again and again. Only the first may throw. */
export async function keepFresh(signal, refresh) {
  await refresh();
  setTimeout(repeat, PAUSE_MS, signal, refresh);
}

/** Runs `refresh` while the page is open and seen, and tells the reader when it fails. */
export async function repeat(signal, refresh) {
  if (signal.aborted) return;
  try {
    if (!document.hidden) await refresh();
    showTrouble(null);
  } catch (error) {
    if (!signal.aborted) showTrouble(`${error.message} Trying again.`);
  }
  setTimeout(repeat, PAUSE_MS, signal, refresh);
}

export function showTrouble(message) {
  patch(document.getElementById("trouble"), message);
}

/** Wraps `work` so that its runs never overlap. Calls that come during one run are served together by the next. */
export function oneAtATime(work) {
  let last = Promise.resolve();
  let next = null;
  const start = () => {
    next = null;
    return work();
  };
  return () => (next ??= last = last.then(start, start));
}
