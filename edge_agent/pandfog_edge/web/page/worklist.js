import { listen, send } from "./api.js";
import { button, fill, h, panel, refill, table } from "./dom.js";
import { dropTarget } from "./drop.js";
import { badge, involvement, link, moment, slabsDone } from "./words.js";

const PAGE = 50;
const TYPING_MS = 200;

const figure =
  (side) =>
  ({ finding }) =>
    finding && involvement(finding, side);
const COLUMNS = [
  ["Result", badge],
  [
    "Patient or scan",
    (job) => [
      link(job),
      !job.superseded_by && h("small", {}, job.error ?? job.finding?.withheld),
      job.finding?.needs_review && h("small", { class: "alarm" }, "Review the outlines."),
      job.delivery_error && h("small", { class: "alarm" }, `Not delivered: ${job.delivery_error}`),
    ],
  ],
  ["Id", (job) => job.finding?.patient_id],
  ["Study date", (job) => job.finding?.study_date, "date"],
  ["Right lung", figure("right"), "number"],
  ["Left lung", figure("left"), "number"],
  ["Received", (job) => moment(job.received_at), "number optional"],
];

export function showWorklist(main, { session, signal }) {
  const [pending, list, trouble] = [h("div"), h("div"), h("p", { class: "alarm", role: "status" })];
  let [offset, asked, typing] = [0, 0];

  function showFrom(first) {
    offset = first;
    return load();
  }

  async function load() {
    const mine = ++asked;
    const { total, jobs } = await send("POST", "/jobs/search", {
      text: search.value,
      ended: true,
      offset,
      limit: PAGE,
    });
    if (mine !== asked) return;
    const turn = (label, by, able) =>
      able && button(label, () => showFrom(offset + by), { "data-key": label });
    const pages = [
      `${offset + 1} to ${offset + jobs.length} of ${total}`,
      turn("Previous", -PAGE, offset > 0),
      turn("Next", PAGE, offset + PAGE < total),
    ];
    const none = h(
      "p",
      { class: "quiet" },
      search.value ? "No result matches." : "No results yet.",
    );
    refill(
      list,
      jobs.length ? table(COLUMNS, jobs) : none,
      (total > PAGE || offset > 0) && h("p", { class: "row quiet" }, pages),
    );
  }

  function showPending(jobs) {
    const progress = (job) =>
      h("progress", {
        max: job.slabs,
        value: job.slabs && slabsDone(job),
        "aria-label": "Progress",
      });
    const cancel = (job) =>
      button("Cancel", () => send("POST", `/jobs/${job.job}/cancel`), {
        "data-key": `cancel-${job.job}`,
      });
    const columns = [
      ["State", badge],
      ["Scan", (job) => link(job)],
      ["Progress", progress],
      ["Where and why", (job) => job.reason],
    ];
    refill(
      pending,
      jobs.length > 0 &&
        panel(
          "Under way",
          table(session.may("submit") ? [...columns, ["Action", cancel]] : columns, jobs),
        ),
    );
  }

  const oninput = () => {
    clearTimeout(typing);
    typing = setTimeout(() => showFrom(0), TYPING_MS);
  };
  const search = h("input", {
    type: "search",
    placeholder: "Name or id",
    "aria-label": "Search by name or id",
    maxlength: 100,
    autocomplete: "off",
    oninput,
  });
  const reads = session.may("read");
  fill(
    main,
    h("div", { class: "row spread" }, h("h1", {}, "Worklist"), reads && search),
    session.may("submit") && dropTarget(),
    reads && [trouble, pending, h("section", { class: "panel", "aria-label": "Results" }, list)],
  );
  if (reads)
    listen(signal, {
      pending: showPending,
      ended: load,
      open: () => {
        fill(trouble);
        load();
      },
      lost: (why) => fill(trouble, why),
    });
}
