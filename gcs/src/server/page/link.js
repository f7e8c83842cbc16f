// The page's two links to the outside: what its address says to show, and the GCS that it reads from.

import { element } from "./dom.js";

export class Refused extends Error {}
export class SignedOut extends Refused {}

/** It is all in the fragment, so that an address can be shared, and the back button works. */
export const place = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function addressWith(changes) {
  return `#${new URLSearchParams(Object.entries({ ...place(), ...changes }).filter(([, value]) => value))}`;
}

export const link = (changes, ...children) => element("a", { href: addressWith(changes) }, ...children);

export function go(changes) {
  location.hash = addressWith(changes);
}

/** For what changes with every key that is typed. */
export function goWithoutHistory(changes) {
  location.replace(addressWith(changes));
}

// The key leaves the address bar at once, and is sent only as a header, which no other site can cause.
function takeKey() {
  const { key } = place();
  if (!key) return;
  // Other tabs share it, so that an address from a colleague opens. A chat or a terminal easily adds a stray character.
  localStorage.setItem("key", key.match(/\w+\.\d+\.[0-9a-f]{64}/)?.[0] ?? "none");
  history.replaceState(null, "", addressWith({ key: null }));
}

export async function read(path, query = {}) {
  takeKey();
  const key = localStorage.getItem("key");
  const reply = await fetch(`api/${path}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`, {
    headers: key ? { authorization: `Bearer ${key}` } : {},
    signal: AbortSignal.timeout(10_000),
  });
  if (reply.ok) return reply.json();
  const Failure = { 401: SignedOut, 403: SignedOut, 404: Refused }[reply.status] ?? Error;
  throw new Failure(await reply.text());
}

/**
 * Calls `refresh` every second or so, less often if it is slow, and at once when the address changes. Its failures are
 * passed over: the header shows the state of the connection.
 */
export async function keep(refresh, { follows = true } = {}) {
  let [isStale, wake] = [false, () => {}];
  if (follows) addEventListener("hashchange", () => wake((isStale = true)));
  for (;;) {
    const began = Date.now();
    isStale = false;
    const pause = document.hidden ? 0 : await refresh().catch(() => 0);
    const rest = pause ?? Math.min(10_000, 10 * (Date.now() - began));
    if (!isStale) await new Promise((resume) => setTimeout((wake = resume), Math.max(1000, rest)));
  }
}
