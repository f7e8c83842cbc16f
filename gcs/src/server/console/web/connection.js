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

const probe = (origin) => fetch(`${origin}/readyz`, { cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });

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

/** To the first other member whose answer `isBetter` than what this one gives. */
async function moveOn(isBetter, signal) {
  const better = otherOrigins().map(async (origin) => (isBetter(await probe(origin)) ? origin : Promise.reject()));
  const origin = await Promise.any(better).catch(() => null);
  if (origin && !signal.aborted) location.replace(samePlaceAt(origin));
}

/** A former leader still lists its problems. Any other holds the read for a few seconds, and then says why it refuses. */
async function askWhy() {
  const ofStore = ({ problems }) => problems.find(({ kind }) => kind === "store")?.summary;
  whyNoLeader = await read("problems").then(ofStore, (error) => error instanceof Unavailable && error.message);
}

async function check(signal) {
  const reply = await probe(".").catch(() => null);
  if (signal.aborted) return;
  if (!reply) {
    const advice = element("p", {}, `The GCS at ${location.host} does not answer. What is below may be out of date.`);
    show(
      "lost",
      lastSeenAt ? `Disconnected since ${time(lastSeenAt)}` : "Disconnected",
      panel("Disconnected", advice, waysOut()),
    );
    return moveOn(() => true, signal);
  }
  lastSeenAt = Date.now();
  if (reply.ok) {
    whyNoLeader = "";
    return show("live", "Live");
  }
  const words = whyNoLeader && element("p", {}, `${location.host} says: ${whyNoLeader}.`);
  show("lost", "No leader", panel("No member leads", words, memberTable(members), waysOut()));
  // This member may be the one that is cut off.
  await (whyNoLeader ? moveOn((reply) => reply.ok, signal) : askWhy());
}

const showSignedOut = () => access.isSignedOut && show("lost", "Signed out");
access.addEventListener("change", showSignedOut);
showSignedOut();

poll(check, { longestRestMs: 1000 });
poll(async () => (members = await read("members")), { restMs: 3000, longestRestMs: 3000 });

export const knownMembers = () => members;
