// What pages are made of.

import { element } from "./dom.js";
import { number, shortId, shortened } from "./format.js";
import { addressOf, place } from "./place.js";

export const panel = (title, ...children) =>
  element("section", { key: title, class: "panel", "aria-label": title }, element("h2", {}, title), children);

export const columns = (...panels) => element("div", { class: "columns" }, panels);

export const quiet = (...children) => element("p", { class: "quiet" }, children);

export const code = (text) => text && element("code", {}, text);

/** A second line in a cell. */
export const aside = (...children) => children.some(Boolean) && element("span", { class: "aside" }, children);

/** It is coloured by what the word means. */
export const state = (word, text = word) => element("span", { "data-state": word }, text);

export const meter = (share, text) =>
  element("span", { class: "meter" }, element("progress", { value: share || 0 }), text);

export const link = (target, ...children) => element("a", { href: addressOf(target) }, children);

/** To this page with some `changes`. A click brings the panel of that `title` into view. */
export const linkWithin = (title, changes, ...children) =>
  element("a", { href: addressOf({ ...place(), ...changes }), "data-shows": title }, children);

export const links = (...all) => all.flat().some(Boolean) && element("span", { class: "links" }, all);

export const runLink = (id, name) => link({ run: id }, shortened(name ?? "", 60) || shortId(id));

export const nodeLink = (name, id) => name && link({ node: id ? id.slice(0, 12) : name }, shortened(name, 60));

export const ownerLink = (owner) => owner && link({ owner }, shortened(owner, 40));

/** Names without a value are left out. */
export function facts(values) {
  const present = Object.entries(values).filter(([, value]) => [value].flat().some(Boolean));
  return element(
    "dl",
    {},
    present.map(([name, value]) => element("div", { key: name }, element("dt", {}, name), element("dd", {}, value))),
  );
}

/**
 * `cells` has a function for each heading. A column with nothing in it is left out. `sorts` has the headings that the
 * GCS can sort by, the default first, each with its word for that.
 */
export function table(items, cells, { key = () => null, none = "", sorts = {} } = {}) {
  if (!items.length) return none && quiet(none);
  const filled = Object.entries(cells).map(([heading, cell]) => [heading, items.map(cell)]);
  const shown = filled.filter(([, values]) => values.flat().some(Boolean));
  const row = (item, index) =>
    element(
      "tr",
      { key: key(item) },
      shown.map(([heading, values]) => element("td", { "data-label": heading }, values[index])),
    );
  const head = element(
    "tr",
    {},
    shown.map(([heading]) => (sorts[heading] ? sortingHeading(heading, sorts) : element("th", {}, heading))),
  );
  return element("table", {}, element("thead", {}, head), element("tbody", {}, items.map(row)));
}

function sortingHeading(heading, sorts) {
  const { sort = Object.values(sorts)[0], descending } = place();
  const order = sort === sorts[heading] && (descending ? "descending" : "ascending");
  return element(
    "th",
    { "aria-sort": order },
    linkWithin("", { sort: sorts[heading], descending: order === "ascending", skip: null }, heading),
  );
}

/** For a list that is paged by `skip`. */
export function pager(title, { found, page_size }) {
  const skip = Number(place().skip ?? 0);
  if (skip >= found) return skip && quiet(linkWithin(title, { skip: null }, "First page"));
  if (!skip && found <= page_size) return null;
  return quiet(
    links(
      element("span", {}, `${number(skip + 1)} to ${number(Math.min(found, skip + page_size))} of ${number(found)}`),
      skip && linkWithin(title, { skip: Math.max(0, skip - page_size) || null }, "Previous"),
      skip + page_size < found && linkWithin(title, { skip: skip + page_size }, "Next"),
    ),
  );
}

// Each control below shows, and sets, the part of the address that has its name.

export const controls = (...children) => element("div", { key: "controls", class: "controls" }, children);

export const searchBox = (hint, name = "words") =>
  element("input", { key: name, type: "search", name, value: place()[name], placeholder: hint, "aria-label": hint });

export const field = (label, attributes) =>
  element("label", { key: label }, label, element("input", { value: place()[attributes.name], ...attributes }));

export function choice(name, any, words) {
  const option = (word) => element("option", { selected: word === place()[name] }, word);
  const first = Object.assign(element("option", {}, any), { value: "" });
  return element("select", { key: name, name, "aria-label": any }, first, words.map(option));
}
