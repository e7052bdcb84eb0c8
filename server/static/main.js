// Shows the page that the address names, or the sign-in page.

import { forgetSession, get, hasSession, signOut } from "./api.js";
import { fill, patch, tags } from "./dom.js";
import { cardPage } from "./pages/card.js";
import { comparePage } from "./pages/compare.js";
import { jobPage } from "./pages/job.js";
import { jobsPage } from "./pages/jobs.js";
import { newJobPage } from "./pages/new-job.js";
import { signInPage } from "./pages/sign-in.js";
import { deadEnd } from "./parts/messages.js";
import { showTrouble } from "./polling.js";

const { a, button, span } = tags;

const ROUTES = [
  { path: /^\/?$/, page: cardPage, under: "#/" },
  { path: /^\/jobs$/, page: jobsPage, under: "#/jobs" },
  { path: /^\/jobs\/([\w-]+)$/, page: jobPage, under: "#/jobs" },
  { path: /^\/compare$/, page: comparePage, under: "#/jobs" },
  { path: /^\/new$/, page: newJobPage, under: "#/new" },
];
const NAVIGATION = { "#/": "Card", "#/jobs": "Jobs", "#/new": "New job" };

const main = document.querySelector("main");
let visit = new AbortController();

async function navigate() {
  visit.abort();
  const { signal } = (visit = new AbortController());
  showTrouble(null);
  const view = await (hasSession() ? open(signal) : Promise.resolve(signInPage(navigate))).catch((error) =>
    deadEnd(error.message),
  );
  if (signal.aborted) return;
  fill(main, view);
  document.title = `${main.querySelector("h1").textContent} · onecard`;
  scrollTo(0, 0);
  (main.querySelector("[autofocus]") ?? main).focus({ preventScroll: true });
}

/** A page is an async function of its visit that returns its elements, and stops its work when `signal` aborts. */
async function open(signal) {
  const [path, search] = location.hash.slice(1).split("?");
  const route = ROUTES.find((each) => each.path.test(path));
  const me = await get("v1/me");
  signal.throwIfAborted();
  showHeader(me, route?.under);
  if (!route) return deadEnd("There is no such page.");
  return route.page({ me, signal, id: path.match(route.path)[1], query: new URLSearchParams(search) });
}

function showHeader(me, current) {
  const links = Object.entries(NAVIGATION).map(([href, words]) =>
    a({ href, "aria-current": href === current && "page" }, words),
  );
  const leave = () => signOut().catch((error) => showTrouble(`You are still signed in. ${error.message}`));
  patch(document.getElementById("navigation"), links);
  patch(
    document.getElementById("account"),
    span({ class: "quiet" }, me.name),
    button({ class: "plain", onclick: leave }, "Sign out"),
  );
}

addEventListener("hashchange", navigate);
addEventListener("storage", () => (hasSession() ? navigate() : forgetSession())); // Another tab has signed in or out.
navigate();
