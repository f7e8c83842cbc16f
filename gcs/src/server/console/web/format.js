// Numbers and times as text.

import { now } from "./api.js";

const DIGITS = new Intl.NumberFormat("en", { maximumFractionDigits: 4 });
const DATES = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const UNITS = [
  [864e5, "d"],
  [36e5, "h"],
  [6e4, "min"],
  [1e3, "s"],
];

export const number = (value) => DIGITS.format(value);

export const rounded = (value) => number(+value.toFixed(2));

export const percent = (share) => `${Math.round(100 * share)}%`;

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export function size(bytes) {
  const power = Math.min(5, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${+(bytes / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

export const amount = (resource, value) =>
  ["memory", "object_store_memory"].includes(resource) ? size(value) : number(value);

export const resources = (amounts) =>
  Object.entries(amounts)
    .map(([name, value]) => `${amount(name, value)} ${name}`)
    .join(", ");

export function counts(byState) {
  return Object.entries(byState)
    .filter(([, value]) => value)
    .map(([state, value]) => `${number(value)} ${state}`)
    .join(", ");
}

export function span(ms) {
  const [length, unit] = UNITS.find(([length]) => ms >= length) ?? [1, "ms"];
  return `${+(ms / length).toFixed(ms < 10 * length ? 1 : 0)} ${unit}`;
}

/** These two give nothing for a time of 0, which the API uses for none. */
export const age = (at) => at && span(Math.max(0, now() - at));
export const time = (at) => at && DATES.format(at);

export const shortened = (text, longest) => (text.length > longest ? `${text.slice(0, longest)}…` : text);

export const shortId = (id) => id.slice(0, 8);
