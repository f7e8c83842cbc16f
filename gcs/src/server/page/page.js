// The state of the connection, and every panel but those of the fleet and of runs.

import { $, amount, counts, element, facts, number, size, span, table, update } from "./dom.js";
import "./fleet.js";
import { SignedOut, keep, link, read } from "./link.js";
import "./run.js";

const VERDICTS = { never: "no node fits", busy: "busy now", fits: "being placed" };
const HISTORY_MS = 15 * 60_000;
/** With the second between two readings, a GCS that hangs is shown within three. */
const PATIENCE_MS = 1500;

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
  $("run-counts").textContent = counts(status.runs).replace("pending", "waiting");
  const items = waiting.map(({ id, subject, command, verdict, summary }) => {
    const name = subject.startsWith("run") ? link({ run: id, part: null, node: null }, subject) : subject;
    const heading = [name, " ", element("code", {}, id.slice(0, 8)), " ", element("small", { className: verdict }, VERDICTS[verdict] ?? verdict)];
    return element("li", { key: id }, ...heading, element("code", { className: "command" }, command), summary);
  });
  const total = status.runs.pending ?? 0;
  const all = link({ state: "pending", words: null, page: null, on: null }, `List all ${number(total)} waiting runs`);
  const more = total > items.length ? element("p", {}, "These are the first of each kind. ", all) : "";
  update($("waiting"), items.length || total ? element("ul", {}, ...items) : element("p", { className: "empty" }, "Nothing is waiting."), more);
}

function showRay({ ray, now_ms }) {
  $("ray").parentNode.hidden = !ray;
  const rows = (ray ?? []).map(({ kind, id, name, state, since_at_ms, detail }) => [
    kind, element("code", {}, id.slice(0, 8)), name, state, since_at_ms ? span(Math.max(0, now_ms - since_at_ms)) : "-", detail,
  ]);
  const nothing = element("p", { className: "empty" }, "No job runs, and no actor or group waits.");
  update($("ray"), rows.length ? table(["Kind", "Id", "Name", "State", "Age", "Runs or asks for"], rows) : nothing);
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

let lastSeen = null;

function showConnection(failure) {
  const signedOut = failure instanceof SignedOut;
  const since = lastSeen ? ` since ${lastSeen.toLocaleTimeString()}` : "";
  $("connection").textContent = signedOut ? "Signed out" : failure ? `Disconnected${since}; retrying` : "Live";
  $("signed-out").hidden = !signedOut;
  document.querySelector("main").hidden = signedOut || !lastSeen;
  document.body.classList.toggle("disconnected", Boolean(failure));
}

keep(async () => {
  const alarm = setTimeout(showConnection, PATIENCE_MS, new Error("no answer"));
  const overview = await read("overview").catch(showConnection);
  clearTimeout(alarm);
  if (overview) {
    lastSeen = new Date();
    [showCapacity, showWaiting, showRay, showHealth].forEach((show) => show(overview));
    showConnection(null);
  }
  return 0;
}, { follows: false });

keep(async () => {
  const members = await read("members");
  $("members").parentNode.hidden = !members.length;
  const rows = members.map(({ address, role, lag, version, error }) => [
    address, element("span", { className: role }, role), error || `${number(lag ?? 0)} behind`, version,
  ]);
  update($("members"), table(["Address", "Role", "Log", "Version"], rows));
  return 3000;
}, { follows: false });
