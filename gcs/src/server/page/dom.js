// Building the page. Everything from the cluster enters as a text node, never as markup.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/**
 * Gives `parent` these children, reusing the ones that it has, so that a redraw keeps focus, clicks and selections. One
 * that has a `key` reuses only the one with the same key, so the focus stays with its subject when others come and go.
 */
export function update(parent, ...wanted) {
  const children = wanted.map((child) => (child instanceof Node ? child : new Text(child)));
  const keys = new Set(children.map((child) => child.key));
  [...parent.childNodes].filter((old) => old.key && !keys.has(old.key)).forEach((old) => old.remove());
  children.forEach((child, index) => {
    const here = parent.childNodes[index];
    const old = child.key ? [...parent.childNodes].find(({ key }) => key === child.key) : here;
    if (!old) return parent.insertBefore(child, here ?? null);
    if (old !== here) parent.insertBefore(old, here);
    if (old.nodeName !== child.nodeName) old.replaceWith(child);
    else if (old instanceof Element) {
      old.getAttributeNames().filter((name) => !child.hasAttribute(name)).forEach((name) => old.removeAttribute(name));
      [...child.attributes].forEach(({ name, value }) => old.getAttribute(name) === value || old.setAttribute(name, value));
      update(old, ...child.childNodes);
    } else if (old.data !== child.data) old.data = child.data;
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

/** The browser gives a modal dialog the focus, closes it on Escape, and gives the focus back. */
export function showDialog(dialog, isOpen) {
  if (isOpen && !dialog.open) dialog.showModal();
  if (!isOpen && dialog.open) dialog.close();
}

/** `cells` may have a `key`. */
export const row = (cells) => element("tr", { key: cells.key }, ...cells.map((cell) => element("td", {}, cell)));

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

export const amount = (resource, value) => (["memory", "object_store_memory"].includes(resource) ? size(value) : number(value));

export function span(ms) {
  const [length, unit] = [[864e5, "d"], [36e5, "h"], [6e4, "min"], [1e3, "s"]].find(([length]) => ms >= length) ?? [1, "ms"];
  return `${+(ms / length).toFixed(1)} ${unit}`;
}

export function counts(byState) {
  return Object.entries(byState).filter(([, count]) => count).map(([state, count]) => `${number(count)} ${state}`).join(", ");
}

export const time = (ms) => new Date(ms).toLocaleString();

export const shortened = (text, longest) => (text.length > longest ? `${text.slice(0, longest)}…` : text);

/** A command as a shell would need it typed. */
export function quoted(command, longest = 120) {
  const text = command.map((word) => (/^[\p{L}\p{N}_./:=,+@%-]+$/u.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`)).join(" ");
  return shortened(text, longest);
}
