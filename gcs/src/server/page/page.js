// Signing in, staying current, and every panel but the fleet's.

import { $, amount, counts, element, facts, number, size, span, table, update } from "./dom.js";
import { showFleet } from "./fleet.js";

const VERDICTS = { never: "no node fits", busy: "busy now", fits: "being placed" };
const HISTORY_MS = 15 * 60_000;

class SignedOut extends Error {}

// The key leaves the address bar at once, and is sent only as a header, which no other site can cause.
function takeKey() {
  const key = new URLSearchParams(location.hash.slice(1)).get("key");
  if (key) {
    sessionStorage.setItem("key", key);
    history.replaceState(null, "", location.pathname);
  }
}

async function read(path) {
  const key = sessionStorage.getItem("key");
  const reply = await fetch(path, { headers: key ? { authorization: `Bearer ${key}` } : {}, signal: AbortSignal.timeout(10_000) });
  if (reply.status === 401) throw new SignedOut();
  if (!reply.ok) throw new Error(reply.statusText);
  return reply.json();
}

function chart(history, index, now) {
  const shape = (tag, attributes) => {
    const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
    Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, value));
    return made;
  };
  const start = Math.max(now - HISTORY_MS, history[0].at_ms);
  const points = history.map(({ at_ms, used }) => `${(100 * (at_ms - start)) / (now - start || 1)},${98 - 96 * used[index]}`).join(" ");
  const svg = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": "Recent use" });
  svg.append(shape("polygon", { points: `0,100 ${points} 100,100` }), shape("polyline", { points }));
  return [svg, element("span", { className: "empty" }, `the last ${span(now - start)}`)];
}

function showCapacity({ status, history, now_ms }) {
  const resources = [["CPU", "CPUs"], ["memory", "Memory"], ["GPU", "GPUs"]];
  const taken = resources.map(([name]) => (status.total[name] ?? 0) - (status.available[name] ?? 0));
  const latest = { at_ms: now_ms, used: resources.map(([name], index) => taken[index] / status.total[name] || 0) };
  const cards = resources.flatMap(([name, title], index) => {
    if (!status.total[name]) return [];
    const figures = [element("strong", {}, amount(name, taken[index])), ` taken of ${amount(name, status.total[name])}`];
    return element("div", { className: "panel" }, element("h2", {}, title), ...figures, ...chart([...history, latest], index, now_ms));
  });
  $("capacity").replaceChildren(...cards);
}

function showWaiting({ status, waiting }) {
  $("run-counts").textContent = counts(status.runs) && `runs: ${counts(status.runs)}`;
  const rows = waiting.map(({ id, subject, command, verdict, summary }) => [
    element("code", {}, id.slice(0, 8)),
    element("span", {}, subject, element("code", { className: "command" }, command)),
    element("span", { className: verdict }, VERDICTS[verdict] ?? verdict),
    summary,
  ]);
  const nothing = element("p", { className: "empty" }, "Nothing is waiting.");
  update($("waiting"), rows.length ? table(["Id", "First of its kind", "Verdict", "Why"], rows) : nothing);
}

function showHealth({ status: { poller, store, tables, ...status }, now_ms }) {
  $("about").textContent = `version ${status.version}, up ${span(now_ms - status.started_at_ms)}, store: ${store.location}`;
  const warnings = [
    store.error && `The store is failing, so writes wait: ${store.error}`,
    poller.deaths_slowed && "Much of the fleet went silent together. The network may be at fault, so deaths are slowed.",
  ];
  update($("warnings"), ...warnings.filter(Boolean).map((warning) => element("p", {}, warning)));
  update($("poller"), facts([
    ["Mode", status.reporting],
    ["Window", `${poller.window}, with ${poller.in_flight} in flight`],
    ["Latency", span(poller.latency_ms)],
    ["Polls", `${number(poller.polls)}, of which ${number(poller.failures)} failed`],
    ["Silent nodes", number(poller.silent_nodes)],
    ["Oldest report", span(poller.oldest_report_age_ms)],
  ]));
  $("resident").textContent = `${size(status.resident_bytes)} resident`;
  const fullness = (use) => `${Math.round(100 * Math.max(use.entries / use.max_entries || 0, use.bytes / use.max_bytes || 0))}%`;
  const rows = tables.toSorted((a, b) => b.bytes - a.bytes).map((use) => [use.name, number(use.entries), size(use.bytes), fullness(use)]);
  update($("tables"), table(["Table", "Entries", "Bytes", "Of its limit"], rows));
}

let [lastSeen, nodesDue] = [null, 0];

async function refresh() {
  takeKey();
  let failure = null;
  try {
    const overview = await read("api/overview");
    // A large fleet is fetched less often: listing it costs the GCS in proportion.
    if (Date.now() >= nodesDue) {
      const nodes = await read("api/nodes");
      document.querySelector("main").hidden = false;
      showFleet(nodes, overview.now_ms);
      nodesDue = Date.now() + nodes.length / 2;
    }
    $("fleet-counts").textContent = counts(overview.status.nodes);
    [showCapacity, showWaiting, showHealth].forEach((show) => show(overview));
    lastSeen = new Date();
  } catch (error) {
    failure = error;
  }
  const signedOut = failure instanceof SignedOut;
  const since = lastSeen ? ` since ${lastSeen.toLocaleTimeString()}` : "";
  $("connection").textContent = signedOut ? "Signed out" : failure ? `Disconnected${since}; retrying` : "Live";
  $("signed-out").hidden = !signedOut;
  document.querySelector("main").hidden = signedOut || !lastSeen;
  document.body.classList.toggle("disconnected", Boolean(failure));
}

for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resume) => setTimeout(resume, 1000));
}
