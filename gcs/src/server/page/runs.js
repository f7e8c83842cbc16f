// The list of runs. The GCS searches and pages it, so the browser holds one page whatever the history's size.

import { $, counts, element, number, quoted, shortened, span, table, update } from "./dom.js";
import { go, goWithoutHistory, keep, link, place, read } from "./link.js";

export const runLink = (run) => link({ run: run.id, part: null, node: null }, shortened(run.spec.name, 60) || run.id.slice(0, 8));

export function runState(run) {
  const word = run.out_of_touch ? "out of touch" : run.state === "pending" ? "waiting" : run.state;
  return element("span", { className: run.out_of_touch ? "silent" : run.state }, word);
}

export function cause({ out_of_touch, message, exit_code }) {
  return out_of_touch || [exit_code ? `exit code ${exit_code}` : "", message].filter(Boolean).join(": ");
}

export function progress({ tasks }) {
  const all = Object.values(tasks).reduce((sum, count) => sum + count, 0);
  if (!all) return "";
  const [ended, failed] = [tasks.succeeded + tasks.failed + tasks.lost, tasks.failed + tasks.lost];
  const remarks = counts({ failed, cancelled: tasks.cancelled, expired: tasks.expired });
  const text = `${number(ended)} of ${number(all)} tasks${remarks && `, ${remarks}`}`;
  return element("span", {}, element("progress", { max: all, value: ended }), text);
}

export function runTime(run) {
  if (!run.started_at_ms || run.state === "pending") return "";
  return span(run.run_time_ms || Math.max(0, (run.ended_at_ms || Date.now()) - run.started_at_ms));
}

function nodes({ nodes: ids, node_names: names }) {
  if (!ids.length) return "";
  const others = new Set(ids).size - 1;
  return element("span", {}, link({ node: ids[0], run: null }, names[0]), others ? ` and ${others} more` : "");
}

function runRow(run) {
  const name = element("span", {}, runLink(run), element("code", { className: "command" }, quoted(run.spec.command)));
  const outcome = element("span", {}, progress(run), element("span", { className: "cause" }, cause(run)));
  return Object.assign([name, runState(run), run.owner, runTime(run), nodes(run), outcome], { key: run.id });
}

keep(async () => {
  const { words = "", state = "", page, on } = place();
  if (document.activeElement !== $("run-search")) $("run-search").value = words;
  $("run-state").value = state;
  const { runs, next_page_token } = await read("runs", { words, state, page, node: on });
  const none = element("p", { className: "empty" }, words || state || page || on ? "No run matches." : "Nothing has run yet.");
  update($("runs"), runs.length ? table(["Run", "State", "Owner", "Time", "Node", "Outcome"], runs.map(runRow)) : none);
  const steps = [
    on && link({ on: null, page: null }, `Only those on ${on}. Show all`),
    page && link({ page: null }, "Newest"),
    next_page_token && link({ page: next_page_token }, "Older"),
  ];
  update($("run-pages"), ...steps.filter(Boolean));
});

$("run-search").oninput = () => goWithoutHistory({ words: $("run-search").value, page: null });
$("run-state").onchange = () => go({ state: $("run-state").value, page: null });
