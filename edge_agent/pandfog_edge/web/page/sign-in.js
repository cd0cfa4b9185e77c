import { get, pause, send } from "./api.js";
import { field, fill, form, h } from "./dom.js";
import { waitingUploads } from "./drop.js";

function ask(main, path, done, heading, ...fields) {
  const problem = h("p", { class: "alarm", role: "alert" });
  const submit = (values) =>
    send("POST", path, Object.fromEntries(values)).then(done, (error) =>
      fill(problem, error.message),
    );
  fill(main, form({ class: "panel narrow" }, submit, h("h1", {}, heading), fields, problem));
  main.querySelector("input").focus();
}

export async function showSignIn(main, { session, signal, again }) {
  const waiting = waitingUploads();
  // Leaving for the provider in this tab would lose the scans that wait here.
  const provider = { class: "button", href: "/login/openid", target: waiting > 0 && "_blank" };
  ask(
    main,
    "/login",
    again,
    "Sign in",
    field("Name", { name: "name", autocomplete: "username", autocapitalize: "none" }),
    field("Password", { name: "password", type: "password", autocomplete: "current-password" }),
    h("button", { class: "primary" }, "Sign in"),
    session.openid && h("a", provider, "Use my hospital account"),
    waiting > 0 &&
      h(
        "p",
        { class: "caution" },
        `Scans not yet sent: ${waiting}. They go on when whoever chose them signs in here.`,
      ),
  );
  while (waiting && session.openid && !signal.aborted) {
    await pause();
    if ((await get("/login", signal)).name) return again();
  }
}

export function showPassword(main, { session, again }) {
  const first = !session.scopes.length;
  ask(
    main,
    "/password",
    () => (first ? again() : location.assign("#/")),
    "Choose a password",
    field(first ? "One-time password" : "Present password", {
      name: "old",
      type: "password",
      autocomplete: "current-password",
    }),
    field("New password, 12 characters or more", {
      name: "new",
      type: "password",
      minlength: 12,
      autocomplete: "new-password",
    }),
    h("button", { class: "primary" }, "Save"),
  );
}
