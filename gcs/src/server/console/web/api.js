// Reading from the GCS, and the key that it takes. The key is sent only as a header, which no other site can cause.

import { encode } from "./place.js";

const PATIENCE_MS = 15_000;

export class FailedRead extends Error {}
/** Asking again would not help. The message says why. */
export class Refused extends FailedRead {}
/** The GCS has answered that it cannot serve now, and why. */
export class Unavailable extends FailedRead {}

function noAnswer() {
  throw new FailedRead("the GCS does not answer");
}

/** Fires `change` at each sign-in and sign-out. */
export const access = Object.assign(new EventTarget(), { isSignedOut: false, why: "" });

function announce(isSignedOut, why = "") {
  Object.assign(access, { isSignedOut, why }).dispatchEvent(new Event("change"));
}

/** Other tabs share it, so that an address from a colleague opens. */
export const storedKey = () => localStorage.getItem("key");
addEventListener("storage", () => announce(!storedKey()));

const bearing = (key) => (key ? { authorization: `Bearer ${key}` } : {});
const isDenial = (reply) => [401, 403].includes(reply.status);

let signingIn = null;

/** A key that is denied leaves the present one in place. One that the GCS is slow to judge is taken. */
export function signIn(key) {
  signingIn = (async () => {
    const reply = await fetch("api/", { headers: bearing(key), signal: AbortSignal.timeout(1000) }).catch(() => null);
    if (reply && isDenial(reply)) return storedKey() || signOut((await reply.text()).trim());
    localStorage.setItem("key", key);
    announce(false);
  })();
}

export function signOut(why) {
  localStorage.removeItem("key");
  announce(true, why);
}

let clockOffset = 0;

/** By the GCS's clock. */
export const now = () => Date.now() + clockOffset;

export async function request(path, query, signal) {
  await signingIn;
  const key = storedKey();
  // With the cache, a browser makes one read wait for another of the same address.
  const options = { headers: bearing(key), signal, cache: "no-store" };
  const reply = await fetch(`api/${path}?${encode(query)}`, options).catch(noAnswer);
  if (reply.ok) return reply;
  const message = (await reply.text().catch(noAnswer)).trim();
  if (isDenial(reply) && key === storedKey() && !access.isSignedOut) signOut(key ? message : "");
  throw new ([400, 404].includes(reply.status) ? Refused : Unavailable)(message);
}

export async function read(path, query = {}) {
  const reply = await request(path, query, AbortSignal.timeout(PATIENCE_MS));
  if (reply.headers.has("muster-now")) clockOffset = reply.headers.get("muster-now") - Date.now();
  return reply.json().catch(noAnswer);
}
