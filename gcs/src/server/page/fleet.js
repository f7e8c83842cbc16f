// The map of the fleet, its table, and one node's detail. The map is a canvas and the table is cut short, so
// 10,000 nodes cost the browser no more elements than 100.

import { $, amount, element, facts, number, row, size, span, update } from "./dom.js";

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
  ["Name", (node) => node.name, (node) => element("button", { onclick: () => select(node.id) }, node.name)],
  ["State", state, (node) => element("span", { className: state(node) }, state(node))],
  ["Kind", (node) => node.kind],
  ["Address", (node) => node.address],
  ["CPUs taken", (node) => share(node, "CPU"), (node) => use(node, "CPU")],
  ["Memory taken", (node) => share(node, "memory"), (node) => use(node, "memory")],
  ["GPUs taken", (node) => share(node, "GPU"), (node) => use(node, "GPU")],
  ["Report age", (node) => node.report_age_ms ?? Infinity, (node) => (node.death ? "–" : span(node.report_age_ms))],
];

const collator = new Intl.Collator("en", { numeric: true });
const view = { nodes: [], now: 0, selected: null, column: 0, descending: false, cell: 1, columns: 1 };

export function showFleet(nodes, now) {
  // By name, so that a node keeps its square when it dies.
  Object.assign(view, { nodes: nodes.sort((a, b) => collator.compare(a.name, b.name)), now });
  $("no-nodes").hidden = nodes.length > 0;
  $("fleet").hidden = nodes.length === 0;
  draw();
}

function select(id) {
  view.selected = id;
  draw();
}

function draw() {
  const words = $("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const text = (node) => [node.name, node.id, node.address, node.state, state(node), node.kind, ...labels(node)].join(" ").toLowerCase();
  const matching = view.nodes.filter((node) => words.every((word) => text(node).includes(word)));
  drawMap(new Set(matching));
  drawTable(matching);
  drawDetail(view.nodes.find((node) => node.id === view.selected));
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
  const side = cell - (cell > 12 ? 3 : 1);
  view.nodes.forEach((node, index) => {
    const [x, y] = [(index % columns) * cell, Math.floor(index / columns) * cell];
    const paint = (tone, strength) => {
      Object.assign(pen, { fillStyle: tone, globalAlpha: strength * (matching.has(node) ? 1 : 0.15) });
      pen.fillRect(x, y, side, side);
    };
    paint(tones[state(node)] ?? tones.idle, 1);
    if (state(node) === "alive") paint(tones.busy, share(node, "CPU"));
    if (node.id === view.selected) {
      Object.assign(pen, { strokeStyle: getComputedStyle(canvas).color, globalAlpha: 1, lineWidth: 2 });
      pen.strokeRect(x + 1, y + 1, side - 2, side - 2);
    }
  });
}

function drawTable(matching) {
  const key = COLUMNS[view.column][1];
  const order = (a, b) => (typeof key(a) === "string" ? collator.compare(key(a), key(b)) : key(a) - key(b) || 0);
  const shown = matching.toSorted((a, b) => (view.descending ? order(b, a) : order(a, b))).slice(0, MOST_ROWS);
  update($("nodes").tBodies[0], ...shown.map((node) => row(COLUMNS.map(([, value, show = value]) => show(node)))));
  $("nodes").querySelectorAll("th").forEach((heading, index) => {
    heading.ariaSort = index !== view.column ? null : view.descending ? "descending" : "ascending";
  });
  const more = `Showing ${MOST_ROWS} of ${number(matching.length)}. Search or sort to see others.`;
  $("shown").textContent = matching.length > MOST_ROWS ? more : matching.length ? "" : "No node matches.";
}

function drawDetail(node) {
  $("detail").hidden = !node;
  if (!node) return;
  const time = (ms) => new Date(ms).toLocaleString();
  const resources = Object.keys(node.total).map((name) => `${name}: ${node.death ? amount(name, node.total[name]) : `${use(node, name)} taken`}`);
  update(
    $("detail"),
    element("button", { onclick: () => select(null) }, "Close"),
    element("h3", {}, node.name, element("small", { className: state(node) }, state(node))),
    facts([
      ["Id", element("code", {}, node.id)],
      ["Address", node.address],
      ["Resources", resources.join("\n")],
      ["Measured", node.usage && `${number(node.usage.cpu)} cores, ${size(node.usage.memory_bytes)}`],
      ["Labels", labels(node).join("\n")],
      ["Report age", !node.death && span(node.report_age_ms)],
      ["Leases", node.leases.length && `runs ${node.leases.map((run) => run.slice(0, 8)).join(", ")}`],
      ["Drain ends", node.drain_deadline_at_ms && time(node.drain_deadline_at_ms)],
      ["Died", node.death && `${span(Math.max(0, view.now - node.death.died_at_ms))} ago: ${node.death.message}`],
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
$("map").onclick = (event) => select(nodeAt(event)?.id);
$("map").onmousemove = (event) => {
  const node = nodeAt(event);
  $("hover").textContent = node ? `${node.name}: ${state(node)}` : "";
};
$("search").oninput = draw;
addEventListener("resize", draw);
