// One run in full.

import { read } from "./api.js";
import { chart } from "./chart.js";
import { failurePanel } from "./failures.js";
import { number, percent, rounded, shortId, size, span, time } from "./format.js";
import { outputPanel } from "./output.js";
import {
  code,
  columns,
  facts,
  linkWithin,
  links,
  nodeLink,
  ownerLink,
  panel,
  quiet,
  runLink,
  state,
  table,
} from "./parts.js";
import { reason } from "./queue.js";
import { cause, isFinal, progress, request, runTime } from "./runs.js";

const MOST_NODES = 64;

function nodeLinks(names) {
  const distinct = [...new Set(names)];
  return links(
    distinct.slice(0, MOST_NODES).map((name) => nodeLink(name)),
    distinct.length > MOST_NODES && `and ${number(distinct.length - MOST_NODES)} more`,
  );
}

function outcome({ run, why, task_nodes }) {
  const { memory } = run.spec.resources;
  const gpus = Map.groupBy(run.gpu_devices, (gpu) => gpu.node_name);
  return facts({
    Why: why && why.summary !== "it is running" && reason(why),
    "Place in line": why?.place && number(why.place),
    Cause: cause(run),
    Tasks: progress(run),
    Nodes: nodeLinks([...run.node_names, ...task_nodes]),
    GPUs: [...gpus]
      .slice(0, MOST_NODES)
      .map(([node, held]) => `${node}: ${held.map((gpu) => gpu.index).join(", ")}`)
      .join("\n"),
    Submitted: time(run.submitted_at_ms),
    Started: time(run.started_at_ms),
    Ended: time(run.ended_at_ms),
    "Run time": runTime(run),
    "CPU time": run.peak_memory && span(1000 * run.cpu_seconds),
    "Peak memory":
      run.peak_memory &&
      size(run.peak_memory) + (memory ? ` of the ${size(memory)} asked for` : "; none was asked for"),
    "GPU use":
      run.gpu_use !== null && `${percent(run.gpu_use)}, with ${size(run.peak_gpu_memory)} of memory at the most`,
    Preemptions: run.preemptions && number(run.preemptions),
    "Cancelled by": run.cancelled_by,
    "Changed by": run.changed_by,
  });
}

function asked(run) {
  const { spec } = run;
  const runLinks = (ids) => links(ids.map((id) => runLink(id)));
  return facts({
    Command: code(run.command),
    Id: code(run.id),
    Owner: ownerLink(run.owner),
    "Asks for": request(run),
    Directory: code(/^[/~]/.test(spec.cwd) ? spec.cwd : [spec.caller_dir, spec.cwd].filter(Boolean).join("/")),
    Priority: run.priority && number(run.priority),
    Preemptible: spec.preemptible && "yes",
    Labels: Object.entries(spec.labels)
      .map((label) => label.join("="))
      .join("\n"),
    "Only on": nodeLink(spec.node),
    Indexes: spec.array?.indexes,
    After: runLinks(spec.after),
    "After any end of": runLinks(spec.after_any),
    Completes: spec.completes && runLink(spec.completes),
    "Time limit": spec.time_limit_ms && span(spec.time_limit_ms),
    Retries: spec.retries && number(spec.retries),
  });
}

/** Samples are sums so far, so a rate is the difference between two. The dashed line is what was asked for. */
function use({ run, history }) {
  const { CPU: cpus = 0, memory = 0, GPU: gpus } = run.spec.resources;
  const steps = history
    .slice(1)
    .map((sample, index) => ({ ...sample, rise: (name) => Math.max(0, sample[name] - history[index][name]) }));
  if (steps.length < 2) return null;
  const over = (title, format, amount, bound) => {
    // Between two samples a node may have reported no new measurement.
    const samples = steps
      .map((step) => ({ at: step.at_ms, amount: amount(step), bound: bound(step) }))
      .filter((it) => Number.isFinite(it.amount));
    if (!samples.length) return null;
    const { amount: latest, bound: limit } = samples.at(-1);
    return panel(
      title,
      quiet(format(latest), limit && ` of ${format(limit)}`),
      chart(samples, format, `${title}, beside what was asked for`),
    );
  };
  return columns(
    over(
      "CPUs used",
      rounded,
      ({ rise }) => rise("cpu_us") / rise("at_ms") / 1000,
      ({ commands }) => cpus * commands,
    ),
    over(
      "Peak memory",
      size,
      (step) => step.peak_memory,
      () => memory,
    ),
    over(
      "GPUs used",
      rounded,
      ({ rise, commands }) => (gpus * commands * rise("gpu_busy_ms")) / rise("gpu_measured_ms"),
      ({ commands }) => gpus * commands,
    ),
  );
}

function attempts(run) {
  if (!run.earlier_attempts.length) return null;
  const latest = run.node_names.length && { ...run, number: run.attempt, cause: run.state_word };
  return panel(
    "Attempts",
    table([...run.earlier_attempts, latest].filter(Boolean), {
      Attempt: (attempt) => linkWithin("Output", { attempt: attempt.number }, `attempt ${attempt.number}`),
      Nodes: (attempt) => nodeLinks(attempt.node_names),
      Started: (attempt) => time(attempt.started_at_ms),
      Time: runTime,
      Outcome: (attempt) => state(attempt.cause),
      Cause: cause,
    }),
  );
}

export async function runPage(place) {
  const view = await read("run", { id: place.run });
  const { run } = view;
  const groups =
    run.tasks.failed || run.tasks.lost
      ? await read("failures", { id: run.id, cause: place.cause, first: place.first })
      : [];
  return {
    title: run.spec.name || shortId(run.id),
    state: run.state_word,
    body: [
      columns(panel("Now", outcome(view)), panel("Request", asked(run))),
      use(view),
      attempts(run),
      failurePanel(groups, place),
      outputPanel(run, place, { rank: view.failed_rank, task: isFinal(run) ? groups[0]?.tasks[0]?.index : null }),
    ],
  };
}
