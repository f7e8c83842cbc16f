// As much of a terminal as logs and progress bars use: colours, and moving back to write over what is there.
//
// A line is a list of spans, each with a `text`, a `style` and the column of its `start`. It is never changed, only replaced.

/** How far up the cursor can go, and where a line wraps. */
const [ROWS, COLUMNS] = [200, 4096];

const PIECE =
  /\x1b\[([0-?]*)[ -/]*([@-~])|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|\x1b[ -/]*[0-~]|([\0-\x1f\x7f])|([^\0-\x1f\x7f]+)/g;
const UNFINISHED_ESCAPE = /\x1b(?:\[[0-?]{0,64}|\][^\x07\x1b]{0,2048}\x1b?|[ -/]{0,2})$/;

export const textOf = (line) => line.map((span) => span.text).join("");

const widthOf = (line) => (line.length ? line.at(-1).start + line.at(-1).text.length : 0);

function slice(line, from, to = Infinity) {
  return line.flatMap(({ text, style, start }) => {
    const part = text.slice(Math.max(0, from - start), Math.max(0, to - start));
    return part ? { text: part, style, start: Math.max(start, from) } : [];
  });
}

function overwritten(line, span) {
  const [width, { start, text }] = [widthOf(line), span];
  if (start > width) return line.concat({ text: " ".repeat(start - width), start: width }, span);
  return start === width ? line.concat(span) : [...slice(line, 0, start), span, ...slice(line, start + text.length)];
}

/** Of xterm's 256: sixteen that have names, a cube, and greys. */
function colour(index) {
  if (index < 16) return `var(--ansi-${index})`;
  const level = (step) => (step ? 55 + 40 * step : 0);
  const cube = [36, 6, 1].map((weight) => level(Math.floor((index - 16) / weight) % 6));
  return `rgb(${index < 232 ? cube : Array(3).fill(8 + 10 * (index - 232))})`;
}

const EMPHASES = {
  1: { fontWeight: "bold" },
  2: { opacity: 0.7 },
  3: { fontStyle: "italic" },
  4: { textDecoration: "underline" },
  22: { fontWeight: "", opacity: "" },
  23: { fontStyle: "" },
  24: { textDecoration: "" },
};

function restyled(style, codes) {
  while (codes.length) {
    const code = codes.shift();
    const [tens, ones] = [Math.floor(code / 10), code % 10];
    const property = { 3: "color", 9: "color", 4: "backgroundColor", 10: "backgroundColor" }[tens];
    if (!property) style = code ? { ...style, ...EMPHASES[code] } : {};
    else if (ones === 8)
      style = { ...style, [property]: codes.shift() === 5 ? colour(codes.shift()) : `rgb(${codes.splice(0, 3)})` };
    else style = { ...style, [property]: ones === 9 ? "" : colour(ones + (tens > 4 ? 8 : 0)) };
  }
  return style;
}

export class Terminal {
  #past = [];
  #screen = [[]];
  #row = 0;
  #column = 0;
  #style = {};
  #unfinished = "";

  /** It keeps the last `most` lines of those that are wanted. */
  constructor(most, isWanted) {
    Object.assign(this, { most, isWanted });
  }

  lines() {
    const screen = this.#screen.at(-1).length ? this.#screen : this.#screen.slice(0, -1);
    return [...this.#past, ...screen.filter(this.isWanted)].slice(-this.most);
  }

  write(more) {
    const all = this.#unfinished + more;
    this.#unfinished = all.match(UNFINISHED_ESCAPE)?.[0] ?? "";
    for (const [, parameters, command, control, text] of all
      .slice(0, all.length - this.#unfinished.length)
      .matchAll(PIECE)) {
      if (text) this.#print(text);
      else if (control) this.#control(control);
      else if (command) this.#command(command, parameters.split(/[;:]/).map(Number));
    }
  }

  #print(text) {
    for (let done = 0; done < text.length; ) {
      if (this.#column >= COLUMNS) this.#control("\n");
      const part = text.slice(done, done + COLUMNS - this.#column);
      this.#screen[this.#row] = overwritten(this.#screen[this.#row], {
        text: part,
        style: this.#style,
        start: this.#column,
      });
      this.#column += part.length;
      done += part.length;
    }
  }

  #control(character) {
    if (character === "\t") this.#column += 8 - (this.#column % 8);
    if (character === "\b") this.#command("D", [1]);
    if (character === "\r" || character === "\n") this.#column = 0;
    if (character !== "\n" || ++this.#row < this.#screen.length) return;
    this.#screen.push([]);
    if (this.#screen.length <= ROWS) return;
    const gone = this.#screen.shift();
    this.#row--;
    if (this.isWanted(gone)) this.#past.push(gone);
    if (this.#past.length > 2 * this.most) this.#past.splice(0, this.most);
  }

  #command(letter, numbers) {
    const [line, steps] = [this.#screen[this.#row], numbers[0] || 1];
    if (letter === "m") this.#style = restyled(this.#style, numbers);
    if (letter === "K") this.#screen[this.#row] = numbers[0] ? [] : slice(line, 0, this.#column);
    // What a program clears from the whole screen stays, since this is a log.
    if (letter === "J" && !numbers[0]) this.#screen.splice(this.#row, Infinity, slice(line, 0, this.#column));
    const row = this.#row + ({ A: -steps, F: -steps, B: steps, E: steps }[letter] ?? 0);
    const column =
      { C: this.#column + steps, D: this.#column - steps, G: steps - 1, E: 0, F: 0 }[letter] ?? this.#column;
    this.#row = Math.max(0, Math.min(this.#screen.length - 1, row));
    this.#column = Math.max(0, Math.min(COLUMNS, column));
  }
}
