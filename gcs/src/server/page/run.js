// One run in full, with the end of its output.

import { $, amount, element, facts, number, quoted, showDialog, size, span, table, time, update } from "./dom.js";
import { Refused, SignedOut, go, keep, link, place, read } from "./link.js";
import { cause, progress, runState, runTime } from "./runs.js";

const MOST_NODES = 16;

function use(run) {
  if (!run.peak_memory) return [];
  const { CPU: cpus = 0, memory } = run.spec.resources;
  const seconds = ((run.ended_at_ms || Date.now()) - run.started_at_ms) / 1000;
  const isOneCommand = !run.spec.array && run.nodes.length === 1 && seconds > 0;
  const average = isOneCommand ? `, or ${+(run.cpu_seconds / seconds).toFixed(2)} CPUs of the ${number(cpus)} asked for` : "";
  return [
    ["CPU time", span(1000 * run.cpu_seconds) + average],
    ["Peak memory", size(run.peak_memory) + (memory ? ` of the ${size(memory)} asked for` : "; none was asked for")],
  ];
}

function show({ run, why, failures, task_nodes }) {
  const nodes = [...new Map([...run.nodes.map((id, rank) => [id, run.node_names[rank]]), ...task_nodes.map((name) => [name, name])])];
  const nodeLinks = nodes.slice(0, MOST_NODES).map(([id, name]) => link({ node: id, run: null, part: null }, name));
  const failure = (task) => [link({ part: task.index }, `task ${task.index}`), link({ node: task.node_name, run: null, part: null }, task.node_name), cause(task)];
  update(
    $("run-facts"),
    element("h3", {}, run.spec.name || run.id.slice(0, 8), element("small", {}, runState(run))),
    facts([
      ["Why it waits", why?.summary],
      ["Cause", cause(run)],
      ["Progress", progress(run)],
      ["Command", element("code", {}, quoted(run.spec.command, Infinity))],
      ["Id", element("code", {}, run.id)],
      ["Owner", run.owner],
      ["Priority", run.priority && number(run.priority)],
      ["Asks for", Object.entries(run.spec.resources).map(([name, value]) => `${amount(name, value)} ${name}`).join(", ")],
      ["Replicas", run.spec.replicas > 1 && number(run.spec.replicas)],
      ...use(run),
      [run.spec.array ? "Its first tasks' nodes" : "Nodes", nodes.length && element("span", { className: "links" }, ...nodeLinks, nodes.length > MOST_NODES ? "…" : "")],
      ["Submitted", time(run.submitted_at_ms)],
      ["Run time", runTime(run)],
    ]),
    failures.length ? table(["The first that failed", "Node", "Cause"], failures.map(failure)) : "",
  );
  $("part-label").hidden = !run.spec.array && !(run.spec.replicas > 1);
  $("part-name").textContent = run.spec.array ? "Task" : "Rank";
  return String(failures[0]?.index ?? (run.spec.array ? parseInt(run.spec.array.indexes) : 0));
}

async function showOutput(id, part) {
  if (document.activeElement !== $("part")) $("part").value = part;
  const text = await read("output", { id, part }).catch((error) => error);
  const box = $("output");
  const isAtTheEnd = box.scrollTop + box.clientHeight >= box.scrollHeight - 2;
  update(box, text instanceof Error ? `(${text.message})` : text || "(it has printed nothing)");
  if (isAtTheEnd) box.scrollTop = box.scrollHeight;
}

let shown = null;

keep(async () => {
  const { run: id, part } = place();
  if (id !== shown) [$("run-facts"), $("output")].forEach((box) => box.replaceChildren());
  showDialog($("run"), (shown = id));
  if (!id) return;
  try {
    const firstPart = show(await read("run", { id }));
    await showOutput(id, /^\d{1,9}$/.test(part) ? part : firstPart);
  } catch (error) {
    if (error instanceof SignedOut) update($("run-facts"), element("p", {}, $("signed-out").textContent));
    else if (error instanceof Refused) update($("run-facts"), element("p", {}, error.message));
  }
});

$("run").onclose = () => go({ run: null, part: null });
$("part").onchange = () => go({ part: $("part").value });
