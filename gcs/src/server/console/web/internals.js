// The GCS itself.

import { read } from "./api.js";
import { knownMembers } from "./connection.js";
import { age, number, percent, size, span } from "./format.js";
import { memberTable } from "./members.js";
import { code, columns, facts, meter, panel, state, table } from "./parts.js";

const about = ({ store, ray, ...status }) =>
  facts({
    Leader: status.leader,
    Version: status.version,
    Ray: ray?.version,
    "Active head": ray?.heads && (ray.heads.active || state("failed", "none")),
    Up: age(status.started_at_ms),
    Memory: `${size(status.resident_bytes)} resident`,
    Store: `${store.location}, in format ${store.format}`,
    "Writes wait": store.error && state("failed", store.error),
    Cluster: code(status.cluster_id),
    Pin: code(status.pin),
  });

const polling = ({ poller, reporting }) =>
  facts({
    Mode: reporting,
    Window: `${poller.window}, with ${poller.in_flight} in flight`,
    Latency: span(poller.latency_ms),
    Polls: `${number(poller.polls)}, of which ${number(poller.failures)} failed`,
    "Silent nodes": number(poller.silent_nodes),
    "Oldest report": span(poller.oldest_report_age_ms),
  });

const fullness = (use) => Math.max(use.entries / use.max_entries || 0, use.bytes / use.max_bytes || 0);

const tables = (status) =>
  table(
    status.tables.toSorted((a, b) => b.bytes - a.bytes),
    {
      Table: (use) => use.name,
      Entries: (use) => number(use.entries),
      Bytes: (use) => size(use.bytes),
      "Of its limit": (use) => Number.isFinite(fullness(use)) && meter(fullness(use), percent(fullness(use))),
    },
    { key: (use) => use.name },
  );

export async function internalsPage() {
  const { status } = await read("overview");
  return {
    title: "Internals",
    body: [
      columns(panel("GCS", about(status)), panel("Poller", polling(status))),
      panel("Members", memberTable(knownMembers())),
      panel("Tables", tables(status)),
    ],
  };
}
