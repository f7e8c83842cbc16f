// A command's output: live, searched, or saved as a file.

import { Refused, request } from "./api.js";
import { element } from "./dom.js";
import { number, shortId } from "./format.js";
import { code, controls, field, panel, quiet, searchBox } from "./parts.js";
import { isFinal } from "./runs.js";
import { Terminal, textOf } from "./terminal.js";

const MOST_LINES = 2000;
const RETRY_MS = 2000;

/** Where the address chooses no rank or task, it shows the one that has `failed`. */
export function outputPanel(run, place, failed) {
  const { array, replicas, output } = run.spec;
  const chosen = (name, usual) => (/^\d{1,9}$/.test(place[name]) ? Number(place[name]) : usual);
  const task = array && chosen("task", failed.task ?? parseInt(array.indexes || "1"));
  const [rank, attempt] = [chosen("rank", failed.rank ?? 0), chosen("attempt", null)];
  const choosers = [
    array && field("Task", { name: "task", type: "number", min: 0, value: task }),
    replicas > 1 && field("Rank", { name: "rank", type: "number", min: 0, max: replicas - 1, value: rank }),
    run.attempt && field("Attempt", { name: "attempt", type: "number", min: 0, max: run.attempt, value: attempt ?? run.attempt }),
  ];
  if (output) {
    const values = { run: run.id, task, rank, attempt: attempt ?? run.attempt };
    const file = output.replace(/\{(run|task|rank|attempt)\}/g, (pattern, name) => values[name] ?? pattern);
    return panel("Output", controls(choosers), quiet("It goes to the file ", code(file), " on its node."));
  }
  const name = [run.spec.name || shortId(run.id), task ?? (replicas > 1 ? rank : null)].filter((part) => part !== null).join("-");
  // A node keeps the two streams apart, without the order between them.
  const streams = ["stdout", "stderr"].map((stream) => {
    const source = { id: run.id, task, rank, attempt, stream };
    // A retry is another command, and a run that has just started has output at last.
    const key = JSON.stringify([source, place.find, run.attempt, run.state === "pending"]);
    const model = { source, file: `${name}.${stream}.txt`, find: place.find?.toLowerCase() ?? "", isOver: isFinal(run) };
    return element("run-output", { key, model, "data-stream": stream });
  });
  return panel("Output", controls(choosers, searchBox("Search the output", "find")), streams);
}

/** Its spans' styles are set as properties, which the page's policy allows. */
function lineElement(line, find) {
  return element("div", {}, line.map(({ text, style }) => {
    const span = element("span", {}, marked(text, find));
    Object.assign(span.style, style);
    return span;
  }));
}

function marked(text, find) {
  const at = find ? text.toLowerCase().indexOf(find) : -1;
  return at < 0 ? text : [text.slice(0, at), element("mark", {}, text.slice(at, at + find.length)), text.slice(at + find.length)];
}

customElements.define("run-output", class extends HTMLElement {
  #box = element("pre", { tabindex: 0 });
  #note = element("span", { class: "quiet", role: "status" });
  #reading = new AbortController();
  /** The element of each line that is shown. A line that changes is a new one, so the others keep their selection. */
  #elements = new WeakMap();

  connectedCallback() {
    const button = Object.assign(element("button", {}, "Download"), { onclick: () => this.#download() });
    this.replaceChildren(element("p", { class: "controls" }, element("strong", {}, this.model.source.stream), button, this.#note), this.#box);
    document.addEventListener("visibilitychange", this.#restart);
    this.#restart();
  }

  disconnectedCallback() {
    document.removeEventListener("visibilitychange", this.#restart);
    this.#reading.abort();
  }

  /** Whatever would change what it reads changes its key too. */
  draw() {}

  /** A browser has six connections to a host, so a tab that is hidden gives its own back. */
  #restart = async () => {
    this.#reading.abort();
    const { signal } = (this.#reading = new AbortController());
    while (!document.hidden && !signal.aborted) {
      try {
        await this.#follow(signal);
        return document.removeEventListener("visibilitychange", this.#restart);
      } catch (error) {
        if (signal.aborted) return;
        this.#note.textContent = `It cannot be read: ${error.message}.`;
        if (error instanceof Refused && this.model.isOver) return;
        await new Promise((resume) => setTimeout(resume, RETRY_MS));
      }
    }
  };

  /** A search reads all that the node has kept. */
  async #follow(signal) {
    const { source, find } = this.model;
    const reply = await request("output", { ...source, follow: true, tail_lines: find ? null : MOST_LINES }, signal);
    const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
    const terminal = new Terminal(MOST_LINES, (line) => !find || textOf(line).toLowerCase().includes(find));
    let frame = 0;
    const show = () => {
      frame = 0;
      this.#show(terminal.lines());
    };
    // What an earlier reading has shown stays until it is replaced, so that the reader keeps their place.
    if (!this.#box.firstChild) show();
    for (let chunk; !(chunk = await reader.read()).done;) {
      terminal.write(chunk.value);
      frame ||= requestAnimationFrame(show);
    }
  }

  #show(lines) {
    const [box, { find }] = [this.#box, this.model];
    const isAtTheEnd = box.scrollTop + box.clientHeight >= box.scrollHeight - 4;
    const wanted = new Set(lines.map((line) => this.#elements.get(line) ?? this.#elements.set(line, lineElement(line, find)).get(line)));
    [...box.children].filter((old) => !wanted.has(old)).forEach((old) => old.remove());
    let next = box.firstChild;
    for (const line of wanted) {
      if (line === next) next = next.nextSibling;
      else box.insertBefore(line, next);
    }
    if (isAtTheEnd) box.scrollTop = box.scrollHeight;
    const none = find ? "No line matches." : "Nothing is printed here.";
    const cut = `These are the last ${number(MOST_LINES)} lines${find ? " that match" : ""}. Search and Download reach further back.`;
    this.#note.textContent = !lines.length ? none : lines.length >= MOST_LINES ? cut : "";
  }

  async #download() {
    try {
      const href = URL.createObjectURL(await (await request("output", this.model.source)).blob());
      element("a", { href, download: this.model.file }).click();
      URL.revokeObjectURL(href);
    } catch (error) {
      this.#note.textContent = `It cannot be saved: ${error.message}.`;
    }
  }
});
