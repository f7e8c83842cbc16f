// One stream of a command's output: live, searched, or saved as a file.

import { Refused, request } from "./api.js";
import { element } from "./dom.js";
import { number } from "./format.js";
import { Terminal, textOf } from "./terminal.js";

const MOST_LINES = 2000;
const RETRY_MS = 2000;

/** `model` has the `source` to read, the name of its `file`, the text to `find`, and whether the run `isOver`. */
export const streamView = (key, model) => element("run-output", { key, model, "data-stream": model.source.stream });

/** Its spans' styles are set as properties, which the page's policy allows. */
function lineElement(line, find) {
  return element(
    "div",
    {},
    line.map(({ text, style }) => {
      const span = element("span", {}, marked(text, find));
      Object.assign(span.style, style);
      return span;
    }),
  );
}

function marked(text, find) {
  const at = find ? text.toLowerCase().indexOf(find) : -1;
  return at < 0
    ? text
    : [text.slice(0, at), element("mark", {}, text.slice(at, at + find.length)), text.slice(at + find.length)];
}

class StreamView extends HTMLElement {
  #box = element("pre", { tabindex: 0 });
  #note = element("span", { class: "quiet", role: "status" });
  #reading = new AbortController();
  /** The element of each line that is shown. A line that changes is a new one, so the others keep their selection. */
  #elements = new WeakMap();

  connectedCallback() {
    const button = Object.assign(element("button", {}, "Download"), { onclick: () => this.#download() });
    this.replaceChildren(
      element("p", { class: "controls" }, element("strong", {}, this.model.source.stream), button, this.#note),
      this.#box,
    );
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
    for (let chunk; !(chunk = await reader.read()).done; ) {
      terminal.write(chunk.value);
      frame ||= requestAnimationFrame(show);
    }
  }

  #show(lines) {
    const [box, { find }] = [this.#box, this.model];
    const isAtTheEnd = box.scrollTop + box.clientHeight >= box.scrollHeight - 4;
    const wanted = new Set(
      lines.map((line) => this.#elements.get(line) ?? this.#elements.set(line, lineElement(line, find)).get(line)),
    );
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
}

customElements.define("run-output", StreamView);
