// What the address says to show. All of it is in the fragment, so that it can be shared and the back button works.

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

export function savePosition() {
  if (history.state !== scrollY) history.replaceState(scrollY, "");
}
addEventListener("scrollend", savePosition);

// It is read on arrival, since the page that is being replaced may yet scroll.
let leftAt = history.state;
addEventListener("hashchange", () => (leftAt = history.state));

/** To where the reader left this entry of the history, or to the top of a new one. */
export const restorePosition = () => scrollTo(0, leftAt ?? 0);
