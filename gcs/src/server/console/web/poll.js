// Keeping what is shown current.

import { FailedRead, access } from "./api.js";

const LONGEST_REST_MS = 10_000;

/**
 * Calls `refresh` again and again, while the tab is visible and signed in. One that is slow rests longer, which spares a
 * large cluster's GCS. Returns a function that starts afresh; the call that it overtakes sees its signal abort.
 */
export function poll(refresh, { restMs = 1000, longestRestMs = LONGEST_REST_MS } = {}) {
  let current = new AbortController();

  async function repeat(signal) {
    while (!signal.aborted) {
      const began = performance.now();
      // The header tells of failed reads. Any other error is a bug.
      await refresh(signal).catch((error) => error instanceof FailedRead || reportError(error));
      const rest = Math.max(restMs, Math.min(longestRestMs, 10 * (performance.now() - began)));
      await new Promise((resume) => setTimeout(resume, rest));
    }
  }

  function restart() {
    current.abort();
    current = new AbortController();
    if (!document.hidden && !access.isSignedOut) repeat(current.signal);
  }

  document.addEventListener("visibilitychange", restart);
  access.addEventListener("change", restart);
  restart();
  return restart;
}
