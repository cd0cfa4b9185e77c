// The audit log, filtered and in pages, from the latest entry back.

import { get } from "./api.js";
import { button, field, fill, form, h, panel, table } from "./dom.js";
import { link, moment } from "./words.js";

const PAGE = 100;

export function auditPanel({ session, signal }) {
  const [list, exporting] = [
    h("div"),
    h("a", { class: "button", download: "audit.csv" }, "Export"),
  ];
  const subject = (entry) =>
    /^[0-9a-f]{32}$/.test(entry.subject) && session.may("read")
      ? link({ job: entry.subject }, entry.subject.slice(0, 8))
      : entry.subject;
  const columns = [
    ["When", (entry) => moment(entry.at), "date"],
    ["Who", (entry) => entry.who],
    ["From", (entry) => entry.address, "optional"],
    ["Did", (entry) => entry.action],
    ["To", subject],
  ];

  /** `starts` holds the entry before which each page so far begins. */
  async function show(filter, starts = []) {
    const before = starts.length ? `&before=${starts.at(-1)}` : "";
    const found = await get(`/audit?${filter}&limit=${PAGE + 1}${before}`, signal);
    const entries = found.slice(0, PAGE);
    exporting.href = `/audit.csv?${filter}`;
    fill(
      list,
      entries.length ? table(columns, entries) : h("p", { class: "quiet" }, "No entry matches."),
      h(
        "p",
        { class: "row" },
        starts.length > 0 && button("Later", () => show(filter, starts.slice(0, -1))),
        found.length > PAGE &&
          button("Earlier", () => show(filter, [...starts, entries.at(-1).number])),
      ),
    );
  }

  const optional = (label, name, more) => field(label, { name, required: false, ...more });
  const filters = form(
    { class: "row" },
    (values) => show(new URLSearchParams([...values].filter(([, value]) => value))),
    optional("Who", "who", { size: 10 }),
    optional("Did", "action", { size: 10, maxlength: 64 }),
    optional("To", "subject", { size: 10, maxlength: 64 }),
    optional("From day", "since", { type: "date" }),
    optional("To day", "until", { type: "date" }),
    h("button", {}, "Filter"),
    exporting,
  );
  show("");
  return panel("Audit log", filters, list);
}
