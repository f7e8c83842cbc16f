// The fleet, as a map and as a list.

import { read } from "./api.js";
import { amount } from "./format.js";
import { fleetMap } from "./map.js";
import { aside, controls, links, meter, nodeLink, ownerLink, pager, panel, searchBox, state, table } from "./parts.js";

const SORTS = { Name: "name", State: "state", CPUs: "cpus", Memory: "memory", GPUs: "gpus" };

export function taken(node, name) {
  const total = node.total[name];
  if (!total || node.death) return null;
  const used = total - (node.available[name] ?? 0);
  return meter(used / total, `${amount(name, used)} of ${amount(name, total)}`);
}

/** Why it is not simply alive. */
export const trouble = (node) =>
  node.death?.message || node.failed_polls.at(-1)?.error || node.fault || node.drain_reason;

const nodeTable = (nodes) =>
  table(
    nodes,
    {
      Name: (node) => nodeLink(node.name, node.id),
      State: (node) => [state(node.condition), aside(trouble(node))],
      CPUs: (node) => taken(node, "CPU"),
      Memory: (node) => taken(node, "memory"),
      GPUs: (node) => taken(node, "GPU"),
      "Taken by": (node) =>
        links([...new Set(Object.values(node.holders).map((holder) => holder.owner))].map(ownerLink)),
      Address: (node) => node.address,
    },
    { key: (node) => node.id, none: "No node matches.", sorts: SORTS },
  );

export async function nodesPage({ words, sort, descending, skip }) {
  const found = await read("nodes", { words, sort, descending, skip });
  return {
    title: "Nodes",
    body: [
      controls(searchBox("Search by name, address, state, label or owner")),
      panel("Fleet", fleetMap(found.squares)),
      found.squares.length && panel("List", nodeTable(found.nodes), pager("List", found)),
    ],
  };
}
