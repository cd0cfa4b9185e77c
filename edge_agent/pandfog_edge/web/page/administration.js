import { get, send } from "./api.js";
import { button, field, fill, form, h, panel, table } from "./dom.js";
import { link, moment } from "./words.js";

const SECRETS = { person: "one-time password", program: "client secret" };
const mayEndSecret = (name) => confirm(`The present secret of ${name} will stop working. Go on?`);

export async function showAdministration(main, context, issued) {
  const [accounts, entries] = await Promise.all(
    ["/accounts", "/audit"].map((path) => get(path, context.signal)),
  );
  const issue = async (account) => {
    const taken = (await get("/accounts", context.signal)).some(
      ({ name }) => name === account.name.toLowerCase(),
    );
    if (taken && !mayEndSecret(account.name)) return;
    await showAdministration(main, context, await send("POST", "/accounts", account));
  };
  const renew = async ({ name }) => {
    if (!mayEndSecret(name)) return;
    await showAdministration(
      main,
      context,
      await send("POST", `/accounts/${encodeURIComponent(name)}/secret`),
    );
  };
  const remove = async ({ name }) => {
    if (!confirm(`Remove ${name}?`)) return;
    await send("DELETE", `/accounts/${encodeURIComponent(name)}`);
    await showAdministration(main, context);
  };
  const actions = (account) =>
    account.name !== context.session.name &&
    h(
      "div",
      { class: "row" },
      button("New secret", () => renew(account)),
      button("Remove", () => remove(account)),
    );
  const scope = (value) =>
    h(
      "label",
      {},
      h("input", { type: "checkbox", name: "scopes", value, checked: value !== "admin" }),
      value,
    );
  const subject = (entry) =>
    /^[0-9a-f]{32}$/.test(entry.subject)
      ? link({ job: entry.subject }, entry.subject.slice(0, 8))
      : entry.subject;
  fill(
    main,
    h("div", { class: "row spread" }, h("h1", {}, "Administration")),
    issued &&
      h(
        "p",
        { class: "panel caution", role: "status" },
        `The ${SECRETS[issued.account.kind]} of ${issued.account.name}, shown only now: `,
        h("span", { class: "secret" }, issued.secret),
      ),
    panel(
      "Accounts",
      table(
        [
          ["Name", (a) => a.name],
          ["Kind", (a) => a.kind],
          ["Scopes", (a) => a.scopes.join(", ")],
          ["Actions", actions],
        ],
        accounts,
      ),
    ),
    panel(
      "New account",
      form(
        { class: "row" },
        (values) =>
          issue({
            name: values.get("name").trim(),
            kind: values.get("kind"),
            scopes: values.getAll("scopes"),
          }),
        field("Name", { name: "name", autocomplete: "off" }),
        h(
          "label",
          {},
          "Kind",
          h("select", { name: "kind" }, h("option", {}, "person"), h("option", {}, "program")),
        ),
        ["read", "submit", "admin"].map(scope),
        h("button", { class: "primary" }, "Add"),
      ),
    ),
    panel(
      "Audit log, the latest 100",
      table(
        [
          ["When", (e) => moment(e.at), "date"],
          ["Who", (e) => e.who],
          ["From", (e) => e.address],
          ["Did", (e) => e.action],
          ["To", subject],
        ],
        entries,
      ),
    ),
  );
}
