// How a job is put into words, alike on every screen.

import { h } from "./dom.js";

const STATES = {
  receiving: "Receiving",
  received: "Waiting",
  computing: "Measuring",
  cancelled: "Cancelled",
};

export const hasEnded = (job) => !["receiving", "received", "computing"].includes(job.state);
export const title = (job) => job.finding?.patient_name || job.scan;
export const link = (job, text = title(job)) =>
  h("a", { href: `#/job/${job.job}`, "data-key": job.job }, text);
export const moment = (iso) => new Date(iso).toLocaleString("sv-SE").slice(0, 16);
export const slabsDone = (job) => Object.values(job.slabs_by).reduce((a, b) => a + b, 0);
export const ranOn = (job) =>
  Object.entries(job.slabs_by)
    .map(([machine, slabs]) => `${machine}: ${slabs}`)
    .join(", ");

/** A side's figure. Where neither side has one, the header check has withheld them. */
export const involvement = (finding, side) =>
  (finding[`${side}_percent`] ?? finding.right_percent ?? finding.left_percent) == null
    ? "withheld"
    : percent(finding[`${side}_percent`]);

/** Cut, not rounded, as in the report: 24.96 must not read 25.0 beside the grade for under 25. */
export const percent = (value) =>
  value == null ? "not found" : `${value.toFixed(2).slice(0, -1)} %`;

export function badge(job) {
  const grade = job.finding?.ct_grade;
  const [text, style] = job.superseded_by
    ? [job.withdrawn ? "Withdrawn" : "Replaced"]
    : STATES[job.state]
      ? [STATES[job.state]]
      : job.state !== "done"
        ? ["Not analysed", "alarm"]
        : grade == null
          ? ["No grade", "caution"]
          : [`Grade ${grade}`, `grade-${grade}`];
  return h("span", { class: `badge ${style ?? ""}` }, text);
}
