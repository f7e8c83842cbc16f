// All that waits, in its order, with the reasons.

import { read } from "./api.js";
import { element } from "./dom.js";
import { age, number, time } from "./format.js";
import { aside, link, linkWithin, links, ownerLink, panel, quiet, state, table } from "./parts.js";
import { named, progress, request } from "./runs.js";

export function reason({ verdict, summary, starts_by_at_ms }) {
  return [
    verdict === "never" ? state("failed", summary) : summary,
    aside(starts_by_at_ms && `It starts by ${time(starts_by_at_ms)}.`),
  ];
}

/** Of Ray's jobs, actors, groups and tasks. */
export const reasonTable = (explanations) =>
  table(explanations, {
    What: ({ id, subject }) => (id ? link({ ray: id }, subject) : subject),
    Why: reason,
  });

const waitingTable = (waiting, firstPlace) =>
  table(
    waiting,
    {
      Place: (_, index) => firstPlace && number(firstPlace + index),
      Run: ({ run }) => [named(run), progress(run)],
      Owner: ({ run }) => ownerLink(run.owner),
      Priority: ({ run }) => run.priority && number(run.priority),
      "Asks for": ({ run }) => request(run),
      Waited: ({ since_at_ms }) => age(since_at_ms),
      Why: ({ why }) => reason(why),
    },
    { key: ({ run }) => run.id },
  );

export async function queuePage(place) {
  const { queued, skip, next, outside, outside_in_all, ray } = await read("queue", { skip: place.skip });
  const steps = links(
    skip && linkWithin("In line", { skip: null }, "First page"),
    next && linkWithin("In line", { skip: next }, "Next"),
  );
  const rest =
    outside_in_all > outside.length &&
    quiet(
      link(
        { view: "runs", state: "pending" },
        `These are the first of ${number(outside_in_all)}. List all pending runs`,
      ),
    );
  const panels = [
    (queued.length || skip) && panel("In line", waitingTable(queued, skip + 1), steps && quiet(steps)),
    outside.length && panel("Not in line yet", waitingTable(outside), rest),
    ray.length && panel("Ray's work", reasonTable(ray)),
  ];
  return {
    title: "Queue",
    body: panels.some(Boolean) ? panels : element("p", { class: "panel" }, "Nothing is waiting."),
  };
}
