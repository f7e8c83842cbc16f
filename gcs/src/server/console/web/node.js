// One node in full.

import { read } from "./api.js";
import { amount, rounded, size, span, time } from "./format.js";
import { gpuTiles } from "./gpus.js";
import { taken } from "./nodes.js";
import { code, columns, facts, panel } from "./parts.js";
import { rayPanels } from "./ray-work.js";
import { runPanels } from "./runs.js";

const about = (node) =>
  facts({
    Died: node.death && `${time(node.death.died_at_ms)}: ${node.death.message}`,
    "Failed polls": (node.death?.evidence ?? node.failed_polls)
      .map((poll) => `${time(poll.failed_at_ms)}: ${poll.error}`)
      .join("\n"),
    "Takes no work": node.fault,
    "Drained for": node.drain_reason,
    "Drain ends": time(node.drain_deadline_at_ms),
    "No cgroups": node.why_no_cgroups,
    Id: code(node.id),
    Address: node.address,
    Labels: Object.entries(node.labels)
      .map((label) => label.join("="))
      .join("\n"),
    Version: node.version,
    Joined: time(node.joined_at_ms),
    "Report age": node.report_age_ms !== null && span(node.report_age_ms),
  });

const resources = (node) =>
  facts({
    ...Object.fromEntries(
      Object.entries(node.total).map(([name, total]) => [name, taken(node, name) ?? amount(name, total)]),
    ),
    "In real use": node.usage && `${rounded(node.usage.cpu)} CPUs and ${size(node.usage.memory_bytes)}`,
  });

export async function nodePage(place) {
  const node = await read("node", { id: place.node });
  const work =
    node.kind === "ray"
      ? rayPanels(await read("ray", { node: node.id }))
      : await runPanels({ node: node.name }, ["running", "finished"]);
  return {
    title: node.name,
    state: node.condition,
    body: [
      columns(panel("Node", about(node)), panel("Resources", resources(node))),
      node.gpus.length && panel("GPUs", gpuTiles(node)),
      work,
    ],
  };
}
