// A finished job: the viewer, with the tools, the review, the figures, the trend and the files.

import { get, send } from "../api.js";
import { button, h, panel, table } from "../dom.js";
import { badge, download, involvement, link, moment, ranOn } from "../words.js";
import { profileChart, trendChart } from "./charts.js";
import { Draft } from "./draft.js";
import { figures } from "./figures.js";
import { reviewPanel } from "./review.js";
import { correctionTools } from "./tools.js";
import { Viewer } from "./viewer.js";

const DICOM_FILES = { "seg.dcm": "DICOM SEG", "sr.dcm": "DICOM SR" };

/** Returns the reader's draft, or null for someone who may not correct this result. */
export async function showResult(main, job, { session, signal, again }, more) {
  const [path, version] = [`/jobs/${job.job}`, `version=${job.version}`];
  const corrects = session.may("review") && !job.superseded_by;
  const shown = job.version;
  const offerToDiscard = (error) => {
    if (!error.status || error.status === 401) throw error;
    const discard = () => send("DELETE", `${path}/draft`).then(again);
    main.append(h("p", { class: "panel alarm" }, error.message, button("Discard", discard)));
  };
  const [view, report, trend, status] = await Promise.all([
    get(`${path}/view?${version}`, signal),
    get(`${path}/files/report.json?${version}`, signal),
    get(`${path}/trend`, signal),
    corrects && get(`${path}/draft`, signal).catch(offerToDiscard),
  ]);
  // The figures on the screen must be those of the version that a decision is about.
  const isBehind = (now) => now.version > shown;
  if (status && isBehind(status)) return void again();
  const draft = status ? new Draft(path, session.name, view.shape, status, signal) : null;
  let steps = 0;
  const masks = () =>
    draft?.status.edits
      ? `draft=true&step=${++steps}`
      : `version=${draft?.status.version ?? job.version}`;
  const viewer = new Viewer(path, view, masks(), signal);
  const hasProfile = view.shape[0] > 1 && report.lungs.right.volume_ml != null;
  const facts = h(
    "div",
    { class: "facts" },
    reviewPanel(job, draft, again),
    figures(report, draft),
    hasProfile && panel("Involvement along the lungs", profileChart(view, viewer)),
    trend.length > 1 && trendPanel(job, trend, viewer),
    more,
    details(job, report),
  );
  main.append(h("div", { class: "reading" }, viewer.element, facts));
  if (draft) {
    viewer.tools.after(correctionTools(viewer, draft, signal));
    const follow = () => main.classList.toggle("edited", draft.status.edits > 0);
    follow();
    signal.addEventListener("abort", () => main.classList.remove("edited"));
    draft.listeners.push(follow, () =>
      isBehind(draft.status) ? again() : viewer.showMasks(masks()),
    );
    draft.flush();
  }
  viewer.start();
  return draft;
}

function trendPanel(job, trend, viewer) {
  const beside = (other) => {
    const toggle = () => {
      const wanted = it.ariaPressed !== "true";
      for (const each of it.closest("table").querySelectorAll("button"))
        each.ariaPressed = String(wanted && each === it);
      return viewer.compareWith(wanted ? other : null);
    };
    const it = button("Show beside", toggle, { "aria-pressed": "false" });
    return it;
  };
  return panel(
    "This patient's scans",
    trendChart(trend),
    table(
      [
        [
          "Study date",
          (other) => [
            link(other, other.finding.study_date || "undated"),
            h("small", {}, other.job !== job.job && beside(other)),
          ],
        ],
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
  );
}

function details(job, report) {
  const masks = ["lungs", "lesions", ...(report.segments ?? []).map(({ mask }) => mask)];
  if (report.lobes_origin) masks.push("lobes");
  const files = {
    "report.json": "Figures",
    ...Object.fromEntries(masks.map((mask) => [`${mask}.nii.gz`, `Mask: ${mask}`])),
    ...(report.source.format === "dicom" && DICOM_FILES),
  };
  const { series_number: number, series_description: description } = report.source.identity;
  return panel(
    "Details",
    number && h("p", {}, `Measured: series ${number} ${description}`),
    h(
      "p",
      { class: "quiet" },
      `${report.source.choice} Received ${moment(job.received_at)}, ready in ${job.seconds} s. `,
      `Slabs by machine: ${ranOn(job)}; ${job.reason}.`,
    ),
    h(
      "p",
      { class: "row" },
      Object.entries(files).map(([name, label]) => download(job, name, label)),
    ),
  );
}
