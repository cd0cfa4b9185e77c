// One job: its figures, the viewer, the patient's trend and its files.

import { get, listen, send } from "./api.js";
import { profileChart, trendChart } from "./charts.js";
import { button, fill, h, panel, table } from "./dom.js";
import { Viewer } from "./viewer.js";
import { badge, hasEnded, involvement, link, moment, percent, ranOn, title } from "./words.js";

const GRADES = [
  "No opacity above 0.5 %",
  ...["under 25 %", "25 to 50 %", "50 to 75 %", "75 % or more"].map(
    (share) => `Opacity in ${share} of the worse lung`,
  ),
];
const REPLACED = "A later job has replaced this one. ";
const WITHDRAWN = "Withdrawn: another job has these images under other patient details. ";
const DELETE_QUESTION =
  "Delete this job and those that it replaced, with their scans? This can't be undone.";
const FILES = {
  "report.json": "Figures",
  "lungs.nii.gz": "Lung masks",
  "lesions.nii.gz": "Lesion masks",
};
const DICOM_FILES = { "seg.dcm": "DICOM SEG", "sr.dcm": "DICOM SR" };

export async function showJob(main, { session, signal, id, again }) {
  const path = `/jobs/${id}`;
  const job = await get(path, signal);
  const redo = async () => (location.hash = `#/job/${(await send("POST", `${path}/redo`)).job}`);
  const remove = async () => {
    if (!confirm(DELETE_QUESTION)) return;
    await send("DELETE", path);
    location.hash = "#/";
  };
  const done = job.state === "done";
  const facts = [job.finding?.patient_id, job.finding?.study_date].filter(Boolean).join(" · ");
  fill(
    main,
    h(
      "div",
      { class: "row spread" },
      h(
        "div",
        { class: "row" },
        h("h1", {}, title(job)),
        h("span", { class: "quiet" }, facts),
        badge(job),
      ),
      h(
        "div",
        { class: "row" },
        done &&
          h(
            "a",
            { class: "button", href: `${path}/files/report.html`, target: "_blank" },
            "Open report",
          ),
        done &&
          h(
            "a",
            { class: "button", href: `${path}/files/report.html`, download: true },
            "Download report",
          ),
        session.may("submit") &&
          !job.superseded_by &&
          (hasEnded(job)
            ? button("Redo", redo)
            : button("Cancel", () => send("POST", `${path}/cancel`))),
        session.may("admin") && hasEnded(job) && button("Delete", remove),
      ),
    ),
    job.superseded_by &&
      h(
        "p",
        { class: `panel ${job.withdrawn ? "alarm" : "caution"}` },
        job.withdrawn ? WITHDRAWN : REPLACED,
        link({ job: job.superseded_by }, "Open it"),
      ),
    job.error && h("p", { class: "panel alarm" }, `Not analysed. ${job.error}`),
    !hasEnded(job) && h("p", { class: "panel" }, "The result appears here when it is ready."),
  );
  const look = async () => {
    const now = await get(path, signal);
    if (hasEnded(now) !== hasEnded(job) || now.superseded_by !== job.superseded_by) again();
  };
  listen(signal, { ended: look, open: look });
  if (done) await showResult(main, job, path, signal);
}

/** A report of release 0.1.0 has no table of segments. */
const releasedSegments = ({ lungs: { total } }) => [
  { name: "Ground glass", volume_ml: total.ground_glass_ml },
  { name: "Consolidation", volume_ml: total.consolidation_ml },
];

async function showResult(main, job, path, signal) {
  const [view, report, trend] = await Promise.all(
    ["view", "files/report.json", "trend"].map((part) => get(`${path}/${part}`, signal)),
  );
  const viewer = new Viewer(`${path}/view`, view, signal);
  const { ct_grade: grade, ct_score: score, withheld } = report.severity;
  const lungs = [
    ["Right", report.lungs.right],
    ["Left", report.lungs.left],
    ["Both", report.lungs.total],
  ];
  const ml = (value, unit = "") => (value == null ? "withheld" : value.toFixed(0) + unit);
  const involved = ([, lung]) =>
    lung.volume_ml == null ? "withheld" : percent(lung.involved_percent);
  const likely = ([, lung]) => lung.involved_range_percent?.join(" to ") ?? "";
  const segments =
    report.segments?.filter(({ mask }) => mask !== "lungs") ?? releasedSegments(report);
  const masks = Object.fromEntries(
    segments
      .filter(({ mask }) => mask && mask !== "lesions")
      .map(({ mask }) => [`${mask}.nii.gz`, `Mask: ${mask}`]),
  );
  const files = Object.entries({
    ...FILES,
    ...masks,
    ...(report.lobes_origin && { "lobes.nii.gz": "Mask: lobes" }),
    ...(report.source.format === "dicom" && DICOM_FILES),
  });
  const facts = h(
    "div",
    { class: "facts" },
    panel(
      grade == null ? "No grade" : GRADES[grade],
      [withheld, ...report.warnings].map((text) => text && h("p", { class: "caution" }, text)),
      table(
        [
          ["Lung", ([name]) => name],
          ["Involved", involved, "number"],
          ["Likely, %", likely, "number"],
          ["Volume, ml", ([, lung]) => ml(lung.volume_ml), "number"],
        ],
        lungs,
      ),
      h(
        "p",
        { class: "quiet" },
        segments.map(({ name, volume_ml }) => [`${name} ${ml(volume_ml, " ml")}`, h("br")]),
      ),
    ),
    report.lobes &&
      panel(
        score == null ? "Lobes" : `CT severity score: ${score} of 25`,
        table(
          [
            ["Lobe", ([key]) => key[0].toUpperCase() + key.slice(1).replace("_", " ")],
            ["Involved", involved, "number"],
            ["Score", ([, lobe]) => String(lobe.score ?? "none"), "number"],
          ],
          Object.entries(report.lobes),
        ),
        h("p", { class: "quiet" }, report.lobes_note),
      ),
    view.shape[0] > 1 &&
      report.lungs.right.volume_ml != null &&
      panel("Involvement along the lungs", profileChart(view, viewer)),
    trend.length > 1 &&
      panel(
        "This patient's scans",
        trendChart(trend),
        table(
          [
            ["Study date", (other) => link(other, other.finding.study_date || "undated")],
            ["Result", badge],
            ["Both", (other) => involvement(other.finding, "total"), "number"],
          ],
          trend,
        ),
        h(
          "p",
          { class: "quiet" },
          "A point or two can come from the protocol or the depth of breath alone.",
        ),
      ),
    panel(
      "Details",
      h(
        "p",
        { class: "quiet" },
        `Received ${moment(job.received_at)}, ready in ${job.seconds} s. `,
        `Slabs by machine: ${ranOn(job)}; ${job.reason}. ${report.source.choice}`,
      ),
      h(
        "p",
        { class: "row" },
        files.map(([name, label]) =>
          h("a", { href: `${path}/files/${name}`, download: true }, label),
        ),
      ),
    ),
  );
  main.append(h("div", { class: "reading" }, viewer.element, facts));
}
