// Every failed task of an array, grouped by cause.

import { element } from "./dom.js";
import { count, number, shortened, span } from "./format.js";
import { code, linkWithin, links, nodeLink, panel, quiet, table } from "./parts.js";

const TITLE = "Failed tasks";

const taskTable = (tasks) =>
  table(
    tasks,
    {
      Task: ({ index }) => linkWithin("Output", { task: index, attempt: null }, `task ${index}`),
      Line: ({ line }) => code(shortened(line, 300)),
      Node: ({ node_name }) => nodeLink(node_name),
      Time: ({ run_time_ms }) => span(run_time_ms),
      Attempt: ({ attempt }) => attempt && number(attempt),
    },
    { key: ({ index }) => `task ${index}` },
  );

function group({ cause, count: all, tasks, next }, isOpen) {
  const steps = links(
    isOpen && linkWithin(TITLE, { cause: null, first: null }, "Fewer"),
    next !== null &&
      (isOpen
        ? linkWithin(TITLE, { first: next }, "Next")
        : linkWithin("", { cause, first: null }, `All ${number(all)}`)),
  );
  return element(
    "div",
    { key: cause, class: "group" },
    element("h3", {}, `${count(all, "task")}: ${cause}`),
    taskTable(tasks),
    steps && quiet(steps),
  );
}

export const failurePanel = (groups, place) =>
  groups.length &&
  panel(
    TITLE,
    groups.map((it) => group(it, it.cause === place.cause)),
  );
