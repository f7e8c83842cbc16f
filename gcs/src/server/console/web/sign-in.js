// Signing in and out. A token is traded at once for a key, which opens the console alone, and is never kept.

import { access, signIn, signOut, storedKey } from "./api.js";
import { $ } from "./dom.js";
import { amend, place } from "./place.js";

/** A chat or a terminal easily adds a stray character. */
const keyIn = (text) => text.match(/\w+\.\d+\.[0-9a-f]{64}/)?.[0];

function takeKeyFromAddress() {
  const { key } = place();
  if (!key) return;
  if (keyIn(key)) signIn(keyIn(key));
  else if (!storedKey()) signOut("the link is cut short or damaged");
  amend({ key: null });
}

async function trade(token) {
  if (!/^[!-~]+$/.test(token)) throw new Error("that is neither a link nor a token");
  const reply = await fetch("sign-in", { method: "POST", headers: { authorization: `Bearer ${token}` } });
  if (!reply.ok) throw new Error((await reply.text()).trim());
  return (await reply.json()).key;
}

function draw() {
  $("sign-in").hidden = !access.isSignedOut;
  $("sign-out").hidden = !storedKey();
  $("why-signed-out").textContent = access.why && `Not signed in: ${access.why}.`;
  // What is shown was read as somebody else.
  document.querySelectorAll(".private").forEach((part) => part.replaceChildren());
  document.title = "Muster";
}

$("sign-in").onsubmit = async (event) => {
  event.preventDefault();
  const secret = $("secret").value.trim();
  $("secret").value = "";
  try {
    signIn(keyIn(secret) ?? (await trade(secret)));
  } catch (error) {
    signOut(error.message);
  }
};
$("sign-out").onclick = () => signOut();
access.addEventListener("change", draw);
addEventListener("hashchange", takeKeyFromAddress);
takeKeyFromAddress();
draw();
