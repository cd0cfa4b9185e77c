// Which screen is shown. Each gets the main element, the session, and a signal that ends when the
// screen does.

import { showAdministration } from "./administration.js";
import { get, send } from "./api.js";
import { button, fill, h, notify } from "./dom.js";
import { forgetUploads } from "./drop.js";
import { showFleet } from "./fleet.js";
import { showJob } from "./job.js";
import { showPassword, showSignIn } from "./sign-in.js";
import { showWorklist } from "./worklist.js";

const TABS = [
  ["", "Worklist", ["read", "submit"]],
  ["fleet", "Fleet", ["read"]],
  ["administration", "Administration", ["admin"]],
];
const SCREENS = {
  "": showWorklist,
  fleet: showFleet,
  administration: showAdministration,
  job: showJob,
  password: showPassword,
};
let leaving = new AbortController();

async function route() {
  leaving.abort();
  leaving = new AbortController();
  const { signal } = leaving;
  const [, place = "", id] = location.hash.split("/");
  const session = await get("/login", signal);
  session.may = (scope) => session.scopes.includes(scope);
  if (!session.name) forgetUploads();
  const tabs = TABS.filter(([, , scopes]) => scopes.some(session.may));
  const tab = ([to, name]) =>
    h("a", { href: `#/${to}`, "aria-current": to === place && "page" }, name);
  fill(document.querySelector("nav"), tabs.map(tab));
  const signOut = button("Sign out", () => send("POST", "/logout").then(route));
  fill(
    document.querySelector("#person"),
    session.name && [
      h("a", { href: "#/password", title: "Change password" }, session.name),
      signOut,
    ],
  );
  fill(document.querySelector("#notices"));
  const main = fill(document.querySelector("main"));
  const show = !session.name
    ? showSignIn
    : !tabs.length
      ? showPassword
      : (place || tabs[0][0]) in SCREENS
        ? SCREENS[place || tabs[0][0]]
        : showWorklist;
  main.focus();
  await show(main, { session, signal, id: encodeURIComponent(id), again: route });
}

addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  if (event.reason.name !== "AbortError") notify(event.reason.message);
});
// A scan dropped beside the target must not make the browser leave the page.
for (const kind of ["dragover", "drop"]) addEventListener(kind, (event) => event.preventDefault());
for (const kind of ["hashchange", "signedout"]) addEventListener(kind, route);
route();
