// Building the page. Everything from the cluster enters as a text node, never as markup.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Gives `parent` these children, reusing the ones that it has, so that a redraw keeps focus, clicks and selections. */
export function update(parent, ...children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (old.nodeName !== child.nodeName) old.replaceWith(child);
    else if (old instanceof Element) update(Object.assign(old, { className: child.className, onclick: child.onclick }), ...child.childNodes);
    else if (old.data !== child.data) old.data = child.data;
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

export const row = (cells) => element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));

export function table(headings, rows) {
  const head = element("tr", {}, ...headings.map((heading) => element("th", {}, heading)));
  return element("table", {}, element("thead", {}, head), element("tbody", {}, ...rows.map(row)));
}

/** Pairs without a value are left out. */
export function facts(pairs) {
  const present = pairs.filter(([, value]) => value);
  return element("dl", {}, ...present.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]));
}

export const number = (value) => value.toLocaleString("en", { maximumFractionDigits: 4 });

export function size(bytes) {
  const power = Math.min(5, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

export const amount = (resource, value) => (resource.endsWith("memory") ? size(value) : number(value));

export function span(ms) {
  const [length, unit] = [[864e5, "d"], [36e5, "h"], [6e4, "min"], [1e3, "s"]].find(([length]) => ms >= length) ?? [1, "ms"];
  return `${+(ms / length).toFixed(1)} ${unit}`;
}

export function counts(byState) {
  return Object.entries(byState).filter(([, count]) => count).map(([state, count]) => `${number(count)} ${state}`).join(", ");
}
