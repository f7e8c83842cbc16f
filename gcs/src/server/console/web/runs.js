// Lists of runs.

import { now, read } from "./api.js";
import { age, counts, number, resources, shortened, span, time } from "./format.js";
import {
  aside,
  choice,
  code,
  controls,
  link,
  linkWithin,
  links,
  meter,
  nodeLink,
  ownerLink,
  panel,
  quiet,
  runLink,
  searchBox,
  state,
  table,
} from "./parts.js";

const STATES = [
  "running",
  "out of touch",
  "pending",
  "held",
  "finished",
  "succeeded",
  "failed",
  "cancelled",
  "expired",
  "lost",
];

export const isFinal = (run) => !["pending", "running"].includes(run.state);

export const cause = ({ out_of_touch, exit_code, message }) =>
  out_of_touch || [exit_code && `exit code ${exit_code}`, message].filter(Boolean).join(": ");

export const request = ({ spec }) => (spec.replicas > 1 ? `${spec.replicas} × ` : "") + resources(spec.resources);

export const named = (run) => [runLink(run.id, run.spec.name), aside(code(shortened(run.command, 120)))];

export function progress({ tasks }) {
  const all = Object.values(tasks).reduce((sum, count) => sum + count, 0);
  if (!all) return null;
  const { succeeded, failed, lost, running, cancelled, expired } = tasks;
  const [ended, remarks] = [succeeded + failed + lost, counts({ failed, lost, running, cancelled, expired })];
  return meter(ended / all, `${number(ended)} of ${number(all)} tasks${remarks && `, ${remarks}`}`);
}

export function runTime(run) {
  if (!run.started_at_ms || run.state === "pending") return null;
  return span(run.run_time_ms || Math.max(0, (run.ended_at_ms || now()) - run.started_at_ms));
}

function whereItIs({ node_names: names }) {
  const others = new Set(names).size - 1;
  return [nodeLink(names[0]), others > 0 && ` and ${number(others)} more`];
}

const runTable = (runs, none) =>
  table(
    runs,
    {
      Run: named,
      State: (run) => state(run.state_word),
      Owner: (run) => ownerLink(run.owner),
      "Asks for": request,
      Age: (run) => !isFinal(run) && age(run.submitted_at_ms),
      Ended: (run) => time(run.ended_at_ms),
      Time: runTime,
      Node: whereItIs,
      Outcome: (run) => [progress(run), aside(cause(run))],
    },
    { key: (run) => run.id, none },
  );

/** One page of the runs in a state. `filters` may have `words`, `owner`, `node` and `page`. */
export async function runPanel(word, filters, { onlyIfAny = false } = {}) {
  const { runs, next } = await read("runs", { ...filters, state: word });
  if (onlyIfAny && !runs.length) return null;
  const title = word[0].toUpperCase() + word.slice(1);
  const { words, owner, node, page } = filters;
  const steps = links(
    page && linkWithin(title, { page: null }, "First page"),
    next &&
      link(
        { view: "runs", words, of: owner, on: node, state: word, page: next },
        runs.length ? "More" : "Search further",
      ),
  );
  return panel(
    title,
    runTable(runs, next ? "None among the first that were searched." : "None."),
    steps && quiet(steps),
  );
}

/** Current work comes first. */
export const runPanels = (filters, words = ["running", "pending", "finished"]) =>
  Promise.all(words.map((word) => runPanel(word, filters)));

export async function runsPage({ words, state: word, of: owner, on: node, page }) {
  const only = [owner && `of ${owner}`, node && `on ${node}`].filter(Boolean).join(" ");
  return {
    title: "Runs",
    body: [
      controls(
        searchBox("Search by name, command, owner or id"),
        choice("state", "Any state", STATES),
        only && linkWithin("", { of: null, on: null, page: null }, `Only those ${only}. Show all`),
      ),
      await (STATES.includes(word) ? runPanel(word, { words, owner, node, page }) : runPanels({ words, owner, node })),
    ],
  };
}
