// An amount over time, beside its bound, on an axis that starts at nothing.

import { element, shape } from "./dom.js";

const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });
const CALENDAR = new Intl.DateTimeFormat(undefined, { dateStyle: "short", timeStyle: "short" });

/** Each sample has `at`, `amount` and `bound`. A bound of 0 is none. `format` makes an amount text. */
export function chart(samples, format, label) {
  const [first, last] = [samples[0].at, samples.at(-1).at];
  const top = Math.max(...samples.flatMap(({ amount, bound }) => [amount, bound])) || 1;
  const x = ({ at }) => (100 * (at - first)) / (last - first || 1);
  const points = (name) =>
    samples.map((sample) => `${x(sample).toFixed(2)},${(100 - (100 * sample[name]) / top).toFixed(2)}`).join(" ");
  const times = last - first < 864e5 ? CLOCK : CALENDAR;
  const ticks = (name, texts) =>
    element(
      "div",
      { class: name },
      texts.map((text) => element("span", {}, text)),
    );
  return element(
    "div",
    { class: "chart" },
    ticks(
      "amounts",
      [top, top / 2, 0].map((amount) => format(amount)),
    ),
    shape(
      "svg",
      { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": label },
      shape("polygon", { points: `0,100 ${points("amount")} ${x(samples.at(-1))},100` }),
      samples.some(({ bound }) => bound) && shape("polyline", { class: "bound", points: points("bound") }),
      shape("polyline", { class: "amount", points: points("amount") }),
    ),
    ticks(
      "times",
      [first, last].map((at) => times.format(at)),
    ),
  );
}
