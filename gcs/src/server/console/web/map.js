// A square for each node. It is a canvas, so 10,000 nodes cost the browser no more elements than ten.

import { element } from "./dom.js";
import { counts } from "./format.js";
import { quiet } from "./parts.js";
import { addressOf } from "./place.js";

const HEIGHT = 240;
const [SMALLEST_CELL, LARGEST_CELL] = [3, 40];
const CONDITIONS = ["alive", "draining", "takes no work", "silent", "dead"];
const TONES = ["free", "taken", ...CONDITIONS.slice(1)];

/** `squares` are as the GCS sends them. */
export function fleetMap(squares) {
  if (!squares.length) return quiet("No node has joined yet. Start one with ", element("code", {}, "raylet"), ".");
  const nodes = squares.map(([name, id, condition, fullness, isFound]) => ({ name, id, condition, fullness, isFound }));
  const byCondition = Object.groupBy(nodes, (node) => node.condition);
  const summary = counts(Object.fromEntries(CONDITIONS.map((it) => [it, byCondition[it]?.length])));
  return [element("p", { class: "summary" }, summary), element("fleet-map", { key: "map", model: nodes })];
}

class FleetMap extends HTMLElement {
  #canvas = element("canvas", {
    role: "img",
    "aria-label": "A square for each node. The page of nodes lists the same.",
  });
  #swatches = TONES.map((tone) => element("span", { "data-tone": tone }, tone));
  #hover = element("span", { class: "hover" });
  #resizes = new ResizeObserver(() => requestAnimationFrame(() => this.draw()));
  #cell = 1;
  #columns = 1;

  connectedCallback() {
    this.replaceChildren(this.#canvas, element("p", { class: "legend" }, this.#swatches, this.#hover));
    this.#canvas.onclick = (event) =>
      this.#nodeAt(event) && location.assign(addressOf({ node: this.#nodeAt(event).id }));
    this.#canvas.onmousemove = (event) => {
      const node = this.#nodeAt(event);
      this.#hover.textContent = node ? `${node.name}: ${node.condition}, ${node.fullness}% taken` : "";
    };
    this.#resizes.observe(this);
    this.draw();
  }

  disconnectedCallback() {
    this.#resizes.disconnect();
  }

  #nodeAt({ offsetX, offsetY }) {
    const column = Math.floor(offsetX / this.#cell);
    return column < this.#columns && this.model[Math.floor(offsetY / this.#cell) * this.#columns + column];
  }

  draw() {
    const [nodes, width] = [this.model, this.clientWidth];
    const cell = (this.#cell = Math.max(
      SMALLEST_CELL,
      Math.min(LARGEST_CELL, Math.floor(Math.sqrt((width * HEIGHT) / nodes.length))),
    ));
    const columns = (this.#columns = Math.max(1, Math.floor(width / cell)));
    Object.assign(this.#canvas, {
      width: width * devicePixelRatio,
      height: Math.ceil(nodes.length / columns) * cell * devicePixelRatio,
    });
    const pen = this.#canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    // The legend has the colours of the present theme.
    const colours = Object.fromEntries(
      this.#swatches.map((it) => [it.dataset.tone, getComputedStyle(it, "::before").backgroundColor]),
    );
    const side = cell - (cell > 12 ? 3 : 1);
    nodes.forEach(({ condition, fullness, isFound }, index) => {
      const [left, top] = [(index % columns) * cell, Math.floor(index / columns) * cell];
      const fill = (tone, share) => {
        pen.fillStyle = colours[tone];
        pen.fillRect(left, top + side * (1 - share), side, side * share);
      };
      pen.globalAlpha = isFound ? 1 : 0.15;
      fill(condition === "alive" ? "free" : condition, 1);
      if (condition === "alive") fill("taken", fullness / 100);
    });
  }
}

customElements.define("fleet-map", FleetMap);
