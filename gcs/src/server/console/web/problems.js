// Whether anything is wrong: a word in the header, and the list above the overview.

import { read } from "./api.js";
import { $, element, update } from "./dom.js";
import { link, state } from "./parts.js";
import { poll } from "./poll.js";

function targetOf({ kind, id }) {
  switch (kind) {
    case "node":
      return id ? { node: id } : { view: "nodes" };
    case "gpu":
      return id ? { node: id } : { view: "gpus", gpu_state: "faulty" };
    case "run":
      return id ? { run: id } : { view: "queue" };
    case "ray-work":
      return id ? { ray: id } : { view: "queue" };
    default:
      return { view: "internals" };
  }
}

poll(
  async (signal) => {
    const { problems } = await read("problems");
    if (signal.aborted) return;
    const items = problems.map((problem) => element("li", {}, link(targetOf(problem), problem.summary)));
    update($("verdict"), items.length ? state("failed", "something is wrong") : state("alive", "no problems"));
    update(
      $("problems"),
      items.length
        ? element("ul", { class: "panel wrong" }, items)
        : element("p", { class: "panel sound" }, "Nothing is wrong."),
    );
  },
  { longestRestMs: 3000 },
);
