// Every GPU, with its holder and its real use.

import { read } from "./api.js";
import { element } from "./dom.js";
import { counts, percent, size } from "./format.js";
import {
  aside,
  choice,
  controls,
  meter,
  nodeLink,
  ownerLink,
  pager,
  panel,
  quiet,
  runLink,
  searchBox,
  state,
} from "./parts.js";

const STATES = ["free", "taken", "idle", "drained", "faulty"];

function tile(gpu, word, holders) {
  const holder = (id) =>
    element("div", {}, runLink(id, holders[id]?.name), holders[id]?.owner && [" of ", ownerLink(holders[id].owner)]);
  return element(
    "li",
    { "data-tone": word, title: gpu.uuid },
    element("div", {}, element("strong", {}, `GPU ${gpu.index}`), " ", state(word)),
    gpu.holders.map(holder),
    gpu.utilization !== null && meter(gpu.utilization, percent(gpu.utilization)),
    aside(gpu.memory_total && `${size(gpu.memory_used)} of ${size(gpu.memory_total)}`),
    aside(gpu.fault || gpu.drained),
  );
}

const models = (node) => [...new Set(node.gpus.map((gpu) => gpu.model))].join(", ");

export const gpuTiles = (node, ...heading) => [
  element("h3", {}, heading, element("span", { class: "quiet" }, models(node))),
  element(
    "ul",
    { class: "tiles" },
    node.gpus.map((gpu, index) => tile(gpu, node.gpu_states[index] ?? "free", node.holders)),
  ),
];

export async function gpusPage({ words, gpu_state, skip }) {
  const found = await read("gpus", { words, gpu_state, skip });
  const summary = counts(found.counts);
  const group = (node) =>
    element(
      "div",
      { key: node.id, class: "group" },
      gpuTiles(node, nodeLink(node.name, node.id), node.condition !== "alive" && state(node.condition)),
    );
  return {
    title: "GPUs",
    body: [
      controls(searchBox("Search by node, model, label or owner"), choice("gpu_state", "Any state", STATES)),
      panel(
        "Devices",
        summary ? element("p", { class: "summary" }, summary) : quiet("No live node that runs commands has a GPU."),
        found.nodes.map(group),
        summary && !found.nodes.length && quiet("No GPU matches."),
        pager("Devices", found),
      ),
    ],
  };
}
