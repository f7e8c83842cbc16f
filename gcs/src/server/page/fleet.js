// The map of the fleet, its table, and one node's detail. The map is a canvas and the table is cut short, so
// 10,000 nodes cost the browser no more elements than 100.

import { $, amount, counts, element, facts, number, row, showDialog, size, span, time, update } from "./dom.js";
import { go, keep, link, place, read } from "./link.js";
import { runLink } from "./runs.js";

const MOST_ROWS = 100;
const MAP_HEIGHT = 260;
const LARGEST_CELL = 40;

const taken = (node, name) => (node.death ? 0 : (node.total[name] ?? 0) - (node.available[name] ?? 0));
const share = (node, name) => taken(node, name) / node.total[name] || 0;
const use = (node, name) => (node.total[name] && !node.death ? `${amount(name, taken(node, name))} of ${amount(name, node.total[name])}` : "–");
// To the API a silent node is still alive or draining. To an operator it is the one to look at.
const state = (node) => (node.failed_polls.length ? "silent" : node.state);
const labels = (node) => Object.entries(node.labels).map((pair) => pair.join("="));

/** A heading, what it sorts by, and what it shows. */
const COLUMNS = [
  ["Name", (node) => node.name, (node) => link({ node: node.id, run: null }, node.name)],
  ["State", state, (node) => element("span", { className: state(node) }, state(node))],
  ["Kind", (node) => node.kind],
  ["Address", (node) => node.address],
  ["CPUs taken", (node) => share(node, "CPU"), (node) => use(node, "CPU")],
  ["Memory taken", (node) => share(node, "memory"), (node) => use(node, "memory")],
  ["GPUs taken", (node) => share(node, "GPU"), (node) => use(node, "GPU")],
  ["Report age", (node) => node.report_age_ms ?? Infinity, (node) => (node.death ? "–" : span(node.report_age_ms))],
];

const collator = new Intl.Collator("en", { numeric: true });
const view = { nodes: [], runs: null, column: 0, descending: false, cell: 1, columns: 1 };

/** An address names a node by its id, or by its name for the latest that had it. */
function selected() {
  const { node } = place();
  return view.nodes.filter(({ id, name }) => node === id || node === name).sort((a, b) => b.joined_at_ms - a.joined_at_ms)[0];
}

/** `key=value` is one label, exactly. An id is not on show, so only a good part of its start finds it. */
function matches(node, word) {
  const lower = (texts) => texts.map((text) => text.toLowerCase());
  if (word.includes("=")) return lower(labels(node)).some((label) => (word.endsWith("=") ? label.startsWith(word) : label === word));
  const texts = lower([node.name, node.address, state(node), node.kind, ...labels(node)]);
  return texts.some((text) => text.includes(word)) || (word.length >= 8 && node.id.startsWith(word));
}

function draw() {
  const words = $("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const matching = view.nodes.filter((node) => words.every((word) => matches(node, word)));
  drawMap(new Set(matching));
  drawTable(matching);
  drawDetail(selected());
}

function drawMap(matching) {
  const [canvas, count] = [$("map"), view.nodes.length];
  const width = canvas.clientWidth;
  const cell = Math.max(3, Math.min(LARGEST_CELL, Math.floor(Math.sqrt((width * MAP_HEIGHT) / count))));
  const columns = Math.max(1, Math.floor(width / cell));
  Object.assign(view, { cell, columns });
  [canvas.width, canvas.height] = [width * devicePixelRatio, Math.ceil(count / columns) * cell * devicePixelRatio];
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  // The legend's swatches have the colours of the present theme.
  const swatch = (name) => [name, getComputedStyle(document.querySelector(`.legend .${name}`), "::before").backgroundColor];
  const tones = Object.fromEntries(["idle", "busy", "draining", "silent", "dead"].map(swatch));
  const chosen = selected();
  const side = cell - (cell > 12 ? 3 : 1);
  view.nodes.forEach((node, index) => {
    const [x, y] = [(index % columns) * cell, Math.floor(index / columns) * cell];
    const paint = (tone, strength) => {
      Object.assign(pen, { fillStyle: tone, globalAlpha: strength * (matching.has(node) ? 1 : 0.15) });
      pen.fillRect(x, y, side, side);
    };
    paint(tones[state(node)] ?? tones.idle, 1);
    if (state(node) === "alive") paint(tones.busy, share(node, "CPU"));
    if (node === chosen) {
      Object.assign(pen, { strokeStyle: getComputedStyle(canvas).color, globalAlpha: 1, lineWidth: 2 });
      pen.strokeRect(x + 1, y + 1, side - 2, side - 2);
    }
  });
}

function drawTable(matching) {
  const key = COLUMNS[view.column][1];
  const order = (a, b) => (typeof key(a) === "string" ? collator.compare(key(a), key(b)) : key(a) - key(b) || 0);
  const shown = matching.toSorted((a, b) => (view.descending ? order(b, a) : order(a, b))).slice(0, MOST_ROWS);
  const cells = (node) => COLUMNS.map(([, value, show = value]) => show(node));
  update($("nodes").tBodies[0], ...shown.map((node) => row(Object.assign(cells(node), { key: node.id }))));
  $("nodes").querySelectorAll("th").forEach((heading, index) => {
    heading.ariaSort = index !== view.column ? null : view.descending ? "descending" : "ascending";
  });
  const more = `Showing ${MOST_ROWS} of ${number(matching.length)}. Search or sort to see others.`;
  $("shown").textContent = matching.length > MOST_ROWS ? more : matching.length ? "" : "No node matches.";
}

function drawDetail(node) {
  showDialog($("detail"), place().node);
  if (!node) return update($("node-facts"), element("p", {}, "The GCS does not know this node."));
  const runs = view.runs?.node === node.name ? view.runs.runs.map(runLink) : [];
  const resources = Object.keys(node.total).map((name) => `${name}: ${node.death ? amount(name, node.total[name]) : `${use(node, name)} taken`}`);
  update(
    $("node-facts"),
    element("h3", {}, node.name, element("small", { className: state(node) }, state(node))),
    facts([
      ["Id", element("code", {}, node.id)],
      ["Address", node.address],
      ["Resources", resources.join("\n")],
      ["Measured", node.usage && `${number(node.usage.cpu)} cores, ${size(node.usage.memory_bytes)}`],
      ["Labels", labels(node).join("\n")],
      ["Report age", !node.death && span(node.report_age_ms)],
      ["Runs", node.kind === "muster" && element("span", { className: "links" }, ...runs, link({ on: node.name, node: null, page: null }, "All, with those that ended"))],
      ["Takes no work", node.fault],
      ["Drain ends", node.drain_deadline_at_ms && time(node.drain_deadline_at_ms)],
      ["Died", node.death && `${time(node.death.died_at_ms)}: ${node.death.message}`],
      ["Failed polls", (node.death?.evidence ?? node.failed_polls).map((poll) => `${time(poll.failed_at_ms)}  ${poll.error}`).join("\n")],
    ]),
  );
}

function nodeAt({ offsetX, offsetY }) {
  const column = Math.floor(offsetX / view.cell);
  return column < view.columns ? view.nodes[Math.floor(offsetY / view.cell) * view.columns + column] : undefined;
}

$("nodes").tHead.rows[0].append(...COLUMNS.map(([heading], index) => {
  const sort = () => {
    Object.assign(view, { descending: view.column === index && !view.descending, column: index });
    draw();
  };
  return element("th", {}, element("button", { onclick: sort }, heading));
}));
$("map").onclick = (event) => go({ node: nodeAt(event)?.id });
$("map").onmousemove = (event) => {
  const node = nodeAt(event);
  $("hover").textContent = node ? `${node.name}: ${state(node)}` : "";
};
$("search").oninput = draw;
new ResizeObserver(draw).observe($("fleet-title"));
addEventListener("hashchange", draw);
$("detail").onclose = () => go({ node: null });

keep(async () => {
  // By name, so that a node keeps its square when it dies.
  view.nodes = (await read("nodes")).filter((node) => !node.superseded).sort((a, b) => collator.compare(a.name, b.name));
  const byState = Object.groupBy(view.nodes, state);
  $("fleet-counts").textContent = counts(Object.fromEntries(["alive", "draining", "silent", "dead"].map((it) => [it, byState[it]?.length])));
  $("no-nodes").hidden = view.nodes.length > 0;
  $("fleet").hidden = view.nodes.length === 0;
  draw();
  // Listing a fleet costs the GCS in proportion to its size.
  return view.nodes.length / 2;
}, { follows: false });

keep(async () => {
  const node = selected();
  if (!node) return;
  view.runs = { node: node.name, ...(await read("runs", { node: node.name, state: "unfinished" })) };
  drawDetail(selected());
});
