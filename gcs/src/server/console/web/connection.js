// Whether the GCS answers, and moving to another member when it does not.

import { Unavailable, access, read, storedKey } from "./api.js";
import { $, element, update } from "./dom.js";
import { time } from "./format.js";
import { memberTable } from "./members.js";
import { links, panel } from "./parts.js";
import { addressOf, place } from "./place.js";
import { poll } from "./poll.js";

/** With the second between two probes, a GCS that hangs is noticed within four. */
const PATIENCE_MS = 2500;

let [members, lastSeenAt, whyNoLeader] = [[], 0, ""];

function show(state, text, outage) {
  document.body.dataset.connection = state;
  $("connection").textContent = text;
  update($("outage"), outage);
}

const probe = (origin, mode) => fetch(`${origin}/readyz`, { mode, signal: AbortSignal.timeout(PATIENCE_MS) });

/** Plain HTTP works only on a member's own machine, so a page that came through a tunnel goes on over TLS. */
function otherOrigins() {
  const protocol = members.some(({ address }) => address === location.host) ? location.protocol : "https:";
  return members.filter(({ address }) => address !== location.host).map(({ address }) => `${protocol}//${address}`);
}

/** Each origin has a storage of its own, so the key goes along. */
const samePlaceAt = (origin) => `${origin}/${addressOf({ ...place(), key: storedKey() })}`;

function waysOut() {
  const others = otherOrigins().map((origin) => element("a", { href: samePlaceAt(origin) }, origin));
  return others.length && element("p", {}, "Other members show the same console: ", links(others));
}

async function moveOn(signal) {
  const answering = otherOrigins().map((origin) => probe(origin, "no-cors").then(() => origin));
  const origin = await Promise.any(answering).catch(() => null);
  if (origin && !signal.aborted) location.replace(samePlaceAt(origin));
}

/** A GCS holds this read for a few seconds, in case a leader comes, and then says why it cannot serve. */
async function askWhy() {
  whyNoLeader = await read("problems").then(() => "", (error) => (error instanceof Unavailable ? error.message : ""));
}

async function check(signal) {
  const reply = await probe(".").catch(() => null);
  if (signal.aborted) return;
  if (!reply) {
    const advice = element("p", {}, `The GCS at ${location.host} does not answer. What is below may be out of date.`);
    show("lost", lastSeenAt ? `Disconnected since ${time(lastSeenAt)}` : "Disconnected", panel("Disconnected", advice, waysOut()));
    return moveOn(signal);
  }
  lastSeenAt = Date.now();
  if (reply.ok) return show("live", "Live", (whyNoLeader = ""));
  const words = whyNoLeader && element("p", {}, `${location.host} says: ${whyNoLeader}.`);
  show("lost", "No leader", panel("No member leads", words, memberTable(members), waysOut()));
  if (!whyNoLeader) await askWhy();
}

const showSignedOut = () => access.isSignedOut && show("lost", "Signed out");
access.addEventListener("change", showSignedOut);
showSignedOut();

poll(check, { longestRestMs: 1000 });
poll(async () => (members = await read("members")), { restMs: 3000, longestRestMs: 3000 });

export const knownMembers = () => members;
