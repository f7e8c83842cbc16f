// What each owner has had, and may have.

import { read } from "./api.js";
import { number, percent, resources, rounded, size, span } from "./format.js";
import { aside, controls, field, ownerLink, panel, quiet, table } from "./parts.js";
import { runPanels } from "./runs.js";

const DAY_MS = 864e5;

function hours(granted, used, unit = 1) {
  return granted && [rounded(granted / unit / 3600), aside(`${percent(used / granted)} used`)];
}

const usageTable = (owners) =>
  table(
    owners,
    {
      Owner: ({ owner }) => ownerLink(owner) || "(none)",
      "GPU hours": (usage) => hours(usage.gpu_seconds, usage.used_gpu_seconds),
      "CPU hours": (usage) => hours(usage.cpu_seconds, usage.used_cpu_seconds),
      "GiB hours": (usage) => hours(usage.memory_byte_seconds, usage.used_memory_byte_seconds, 2 ** 30),
      "Recent share": (usage) => percent(usage.recent_share),
      "Holds now": (usage) => resources(usage.held),
    },
    { key: ({ owner }) => owner, none: "Nothing ran in this period." },
  );

const limitTable = (limits) =>
  table(
    limits,
    {
      Owner: ({ owner }) => ownerLink(owner) || "(default)",
      "Most at once": (limit) => resources(limit.held),
      "Highest priority": (limit) => limit.max_priority !== null && number(limit.max_priority),
      "Longest time": (limit) => limit.max_time_ms && span(limit.max_time_ms),
      "Default time": (limit) => limit.default_time_ms && span(limit.default_time_ms),
      "Default memory": (limit) => limit.default_memory && size(limit.default_memory),
    },
    { key: ({ owner }) => owner, none: "None is set." },
  );

/** Of one `owner`, or of all. */
async function accounts({ owner, since, until }) {
  // While a year is being typed, it is before 1970.
  const period = {
    since_at_ms: Math.max(1, Date.parse(since)),
    until_at_ms: Math.max(1, Date.parse(until) + DAY_MS - 1),
  };
  const { usage, limits } = await read("owners", period);
  const heaviestFirst = usage.toSorted((a, b) => b.gpu_seconds - a.gpu_seconds || b.cpu_seconds - a.cpu_seconds);
  return [
    panel(
      "Usage",
      controls(field("From", { name: "since", type: "date" }), field("Through", { name: "until", type: "date" })),
      usageTable(heaviestFirst.filter((it) => !owner || it.owner === owner)),
      quiet("Hours are what runs were granted. What they used counts once they end. Days are in UTC."),
    ),
    panel("Limits", limitTable(limits.filter((it) => !owner || [owner, ""].includes(it.owner)))),
  ];
}

export const ownersPage = async (place) => ({ title: "Owners", body: await accounts(place) });

export const ownerPage = async (place) => ({
  title: place.owner,
  body: await Promise.all([accounts(place), runPanels({ owner: place.owner })]),
});
