import { get, send } from "./api.js";
import { auditPanel } from "./audit.js";
import { button, field, fill, form, h, panel, table } from "./dom.js";

const SECRETS = { person: "one-time password", program: "client secret" };
const NAME = "\\s*[A-Za-z0-9][A-Za-z0-9._@\\-]{0,63}\\s*";
const mayEndSecret = (name) => confirm(`The present secret of ${name} will stop working. Go on?`);

export async function showAdministration(main, context, issued) {
  const accounts = await get("/accounts", context.signal);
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
      h("input", {
        type: "checkbox",
        name: "scopes",
        value,
        checked: ["read", "submit"].includes(value),
      }),
      value,
    );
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
        field("Name", {
          name: "name",
          autocomplete: "off",
          pattern: NAME,
          title: "Letters, digits and . _ @ -, with no spaces",
        }),
        h(
          "label",
          {},
          "Kind",
          h("select", { name: "kind" }, h("option", {}, "person"), h("option", {}, "program")),
        ),
        ["read", "submit", "review", "admin"].map(scope),
        h("button", { class: "primary" }, "Add"),
      ),
    ),
    auditPanel(context),
  );
  main.querySelector("[role=status]")?.scrollIntoView({ block: "center" });
}
