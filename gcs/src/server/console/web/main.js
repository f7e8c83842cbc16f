// Shows the page that the address names, and keeps it current.
//
// A page is a function from the address's values to a `title`, perhaps a `state`, and a `body`. It keeps nothing.

// First, since it takes the key from the address.
import "./sign-in.js";

import { Refused, read } from "./api.js";
import "./connection.js";
import { $, element, update } from "./dom.js";
import { shortened } from "./format.js";
import { gpusPage } from "./gpus.js";
import { internalsPage } from "./internals.js";
import { nodePage } from "./node.js";
import { nodesPage } from "./nodes.js";
import { overviewPage } from "./overview.js";
import { ownerPage, ownersPage } from "./owners.js";
import { state } from "./parts.js";
import { addressOf, amend, place, restorePosition, savePosition } from "./place.js";
import { poll } from "./poll.js";
import "./problems.js";
import { queuePage } from "./queue.js";
import { rayPage, rayWorkPage } from "./ray-work.js";
import { runPage } from "./run.js";
import { runsPage } from "./runs.js";

/** `#view=runs` is the list, and `#run=ID` one of its subjects. */
const VIEWS = [
  { name: "overview", tab: "Overview", page: overviewPage },
  { name: "runs", tab: "Runs", page: runsPage, subject: "run", subjectPage: runPage },
  { name: "queue", tab: "Queue", page: queuePage },
  { name: "nodes", tab: "Nodes", page: nodesPage, subject: "node", subjectPage: nodePage },
  { name: "gpus", tab: "GPUs", page: gpusPage },
  { name: "owners", tab: "Owners", page: ownersPage, subject: "owner", subjectPage: ownerPage },
  { name: "ray", tab: "Ray", page: rayPage, subject: "ray", subjectPage: rayWorkPage },
  { name: "internals", tab: "Internals", page: internalsPage },
];

function route(values) {
  const ofSubject = VIEWS.find(({ subject }) => subject && values[subject]);
  const view = ofSubject ?? VIEWS.find(({ name }) => name === values.view) ?? VIEWS[0];
  return {
    view,
    page: ofSubject ? view.subjectPage : view.page,
    identity: `${view.name} ${values[view.subject]} ${values.page}`,
  };
}

function notFound(error) {
  if (!(error instanceof Refused)) throw error;
  return { title: "Not found", body: element("p", { class: "panel" }, error.message) };
}

let [shown, underRay] = [null, undefined];

async function show(signal) {
  const { view, page, identity } = route(place());
  const [{ title, state: word, body }, hasRay] = await Promise.all([
    page(place()).catch(notFound),
    underRay ?? read("overview").then(({ status }) => Boolean(status.ray)),
  ]);
  if (signal.aborted) return;
  underRay = hasRay;
  const tab = ({ name, tab }) =>
    element("a", { href: addressOf({ view: name }), "aria-current": name === view.name && "page" }, tab);
  update($("views"), VIEWS.filter(({ name }) => hasRay || name !== "ray").map(tab));
  update(
    $("page"),
    element(
      "div",
      { key: view.name + place()[view.subject] },
      element("h1", {}, title, word && [" ", state(word)]),
      body,
    ),
  );
  document.title = `${shortened(title, 60)} · Muster`;
  document.body.dataset.view = view.name;
  // A link that sorts makes a new entry in the history, and scrolls nowhere.
  if (identity === shown) savePosition();
  else restorePosition();
  shown = identity;
}

const showAtOnce = poll(show);
addEventListener("hashchange", () => {
  // A control that has the focus would keep its old value.
  if (document.activeElement.matches("main input")) document.activeElement.blur();
  showAtOnce();
});
addEventListener("amend", showAtOnce);

$("page").oninput = ({ target: { name, value } }) => amend({ [name]: value, skip: null, page: null });
$("page").onclick = ({ target }) => {
  const title = target.closest("a")?.dataset.shows;
  if (title) document.querySelector(`section[aria-label="${title}"]`).scrollIntoView();
};
