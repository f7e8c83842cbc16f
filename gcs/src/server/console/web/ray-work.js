// Ray's jobs, actors and placement groups.

import { read } from "./api.js";
import { age, number, shortId, shortened } from "./format.js";
import { aside, code, controls, facts, link, links, nodeLink, panel, quiet, searchBox, state, table } from "./parts.js";
import { reason, reasonTable } from "./queue.js";

const KINDS = { job: "Jobs", actor: "Actors", group: "Placement groups" };
const NODES_A_ROW = 8;

export function rayPanels({ work, node_names, most }, mostNodes = NODES_A_ROW) {
  if (!work.length) return quiet("There is no job, actor or placement group to show.");
  const names = new Map(work.map(({ id, name }) => [id, name]));
  const nodes = (ids) =>
    links(
      ids.slice(0, mostNodes).map((id) => nodeLink(node_names[id] ?? shortId(id), id)),
      ids.length > mostNodes && "and more",
    );
  return [...Map.groupBy(work, (it) => it.kind)].map(([kind, alike]) =>
    panel(
      KINDS[kind],
      table(
        alike,
        {
          Name: ({ id, name }) => [
            link({ ray: id }, shortened(name, 60) || shortId(id)),
            aside(name && code(shortId(id))),
          ],
          State: (it) => state(it.state),
          Age: (it) => age(it.since_at_ms),
          Nodes: (it) => nodes(it.nodes),
          Group: ({ group }) => group && link({ ray: group }, names.get(group) || shortId(group)),
          [kind === "job" ? "Runs" : "Asks for"]: (it) => shortened(it.detail, 200),
        },
        { key: (it) => it.id },
      ),
      alike.length === most && quiet(`These are the first ${number(most)}. Search on Ray's page to find others.`),
    ),
  );
}

export async function rayPage({ words }) {
  return {
    title: "Ray",
    body: [controls(searchBox("Search by name, state or id")), rayPanels(await read("ray", { words }))],
  };
}

export async function rayWorkPage(place) {
  const found = await read("ray-work", { id: place.ray });
  const { why } = found;
  const now = panel("Now", facts({ Why: reason(why), Id: code(why.id) }), reasonTable(why.parts));
  return { title: why.subject, body: [now, found.work.length && rayPanels(found, Infinity)] };
}
