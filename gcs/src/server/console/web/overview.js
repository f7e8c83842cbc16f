// The first page: what the cluster has, and how much of it is taken. The problems stand above it.

import { now, read } from "./api.js";
import { chart } from "./chart.js";
import { element } from "./dom.js";
import { amount, counts } from "./format.js";
import { fleetMap } from "./map.js";
import { columns, facts, link, panel } from "./parts.js";
import { runPanel } from "./runs.js";

/** In the order of the GCS's samples. */
const RESOURCES = [
  ["CPU", "CPUs"],
  ["memory", "Memory"],
  ["GPU", "GPUs"],
];

function capacity({ status, history }) {
  return RESOURCES.map(([name, title], index) => {
    const total = status.total[name];
    if (!total) return null;
    const taken = total - (status.available[name] ?? 0);
    const samples = history.map(({ at_ms, resources }) => ({
      at: at_ms,
      amount: resources[index][0],
      bound: resources[index][1],
    }));
    const format = (value) => amount(name, value);
    return panel(
      title,
      element("p", { class: "figure" }, element("strong", {}, format(taken)), ` taken of ${format(total)}`),
      chart(
        [...samples, { at: now(), amount: taken, bound: total }],
        format,
        `${title} taken over time, below the total`,
      ),
    );
  });
}

function work({ runs, ray }) {
  const counted = (target, byState) => counts(byState) && link(target, counts(byState));
  return facts({
    Runs: counted({ view: "runs" }, runs) || (!ray && "none yet"),
    "Ray's jobs": ray && (counted({ view: "ray" }, ray.jobs) || "none yet"),
    Actors: ray && counted({ view: "ray" }, ray.actors),
    "Placement groups": ray && counted({ view: "ray" }, ray.placement_groups),
  });
}

export async function overviewPage() {
  const [overview, { squares }, running] = await Promise.all([
    read("overview"),
    read("nodes"),
    runPanel("running", {}, { onlyIfAny: true }),
  ]);
  return {
    title: "Overview",
    body: [
      columns(capacity(overview)),
      panel("Fleet", fleetMap(squares)),
      panel("Work", work(overview.status)),
      running,
    ],
  };
}
