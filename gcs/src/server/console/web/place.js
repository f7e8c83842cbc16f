// What the address says to show. All of it is in the fragment, so that it can be shared and the back button works.

const MOST_POSITIONS = 100;

export const place = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** Names without a value are left out. */
export const encode = (values) =>
  new URLSearchParams(Object.entries(values).filter(([, value]) => value || value === 0));

export const addressOf = (values) => `#${encode(values)}`;

/** It makes no entry in the history, since it is for what changes with every key that is typed. */
export function amend(changes) {
  history.replaceState(history.state, "", addressOf({ ...place(), ...changes }));
  dispatchEvent(new Event("amend"));
}

// A page is drawn only once its data has come, which is too late for the browser's own restoring.
history.scrollRestoration = "manual";
const positions = new Map();

function enter() {
  if (!history.state) history.replaceState(Math.random(), "");
  return history.state;
}

let entry = enter();

addEventListener("hashchange", () => {
  positions.delete(entry);
  positions.set(entry, scrollY);
  if (positions.size > MOST_POSITIONS) positions.delete(positions.keys().next().value);
  entry = enter();
});

/** To where the reader left this entry of the history, or to the top of a new one. */
export const restorePosition = () => scrollTo(0, positions.get(entry) ?? 0);
