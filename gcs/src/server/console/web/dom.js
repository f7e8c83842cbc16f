// Making and changing elements. Everything from the cluster enters as a text node, never as markup.

export const $ = (id) => document.getElementById(id);

/** Lists are flattened and what is false is left out, so `condition && child` works. A number must be made text first. */
const nodesOf = (children) =>
  children
    .flat(Infinity)
    .filter(Boolean)
    .map((child) => (child instanceof Node ? child : new Text(child)));

function fill(made, { key, model, ...attributes }, children) {
  for (const [name, value] of Object.entries(attributes)) if (value || value === 0) made.setAttribute(name, value);
  made.append(...nodesOf(children));
  return Object.assign(made, { key }, model && { model });
}

/** `key` and `model` are for `update`, and the rest are attributes. */
export const element = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const shape = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/**
 * Gives `parent` these children, reusing those that it has, so that a redraw keeps focus, clicks and selections. One
 * with a `key` reuses only the one with that key, so the focus stays with its subject when others come and go.
 */
export function update(parent, ...wanted) {
  const children = nodesOf(wanted);
  const keys = new Set(children.map((child) => child.key));
  [...parent.childNodes].filter((old) => old.key && !keys.has(old.key)).forEach((old) => old.remove());
  const keyed = new Map([...parent.childNodes].map((old) => [old.key, old]));
  children.forEach((child, index) => {
    const here = parent.childNodes[index] ?? null;
    const old = child.key ? keyed.get(child.key) : !here?.key && here;
    if (!old) return parent.insertBefore(child, here);
    if (old !== here) parent.insertBefore(old, here);
    imitate(old, child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

function imitate(old, wanted) {
  if (old.nodeName !== wanted.nodeName) return old.replaceWith(wanted);
  if (old instanceof Text) return old.data === wanted.data || (old.data = wanted.data);
  old
    .getAttributeNames()
    .filter((name) => !wanted.hasAttribute(name))
    .forEach((name) => old.removeAttribute(name));
  for (const { name, value } of wanted.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  // One that has a model draws itself.
  if (wanted.model) return old.draw((old.model = wanted.model));
  const { value } = wanted;
  update(old, ...wanted.childNodes);
  if (old.matches("input, select") && old !== document.activeElement) old.value = value;
}
