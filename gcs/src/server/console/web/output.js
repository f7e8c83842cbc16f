// Which of a run's commands to show the output of.

import { shortId } from "./format.js";
import { code, controls, field, panel, quiet, searchBox } from "./parts.js";
import { isFinal } from "./runs.js";
import { streamView } from "./stream.js";

/** Where the address chooses no rank or task, it shows the one that has `failed`. */
export function outputPanel(run, place, failed) {
  const { array, replicas, output } = run.spec;
  const chosen = (name, usual) => (/^\d{1,9}$/.test(place[name]) ? Number(place[name]) : usual);
  const task = array && chosen("task", failed.task ?? parseInt(array.indexes || "1"));
  const [rank, attempt] = [chosen("rank", failed.rank ?? 0), chosen("attempt", null)];
  const choosers = [
    array && field("Task", { name: "task", type: "number", min: 0, value: task }),
    replicas > 1 && field("Rank", { name: "rank", type: "number", min: 0, max: replicas - 1, value: rank }),
    run.attempt &&
      field("Attempt", { name: "attempt", type: "number", min: 0, max: run.attempt, value: attempt ?? run.attempt }),
  ];
  if (output) {
    const values = { run: run.id, task, rank, attempt: attempt ?? run.attempt };
    const file = output.replace(/\{(run|task|rank|attempt)\}/g, (pattern, name) => values[name] ?? pattern);
    return panel("Output", controls(choosers), quiet("It goes to the file ", code(file), " on its node."));
  }
  const name = [run.spec.name || shortId(run.id), task ?? (replicas > 1 ? rank : null)]
    .filter((part) => part !== null)
    .join("-");
  // A node keeps the two streams apart, without the order between them.
  const streams = ["stdout", "stderr"].map((stream) => {
    const source = { id: run.id, task, rank, attempt, stream };
    // A retry is another command, and a run that has just started has output at last.
    const key = JSON.stringify([source, place.find, run.attempt, run.state === "pending"]);
    const model = {
      source,
      file: `${name}.${stream}.txt`,
      find: place.find?.toLowerCase() ?? "",
      isOver: isFinal(run),
    };
    return streamView(key, model);
  });
  return panel("Output", controls(choosers, searchBox("Search the output", "find")), streams);
}
