// A result's figures, which follow the reader's draft while that has edits.

import { fill, h, panel, table } from "../dom.js";
import { percent } from "../words.js";

const GRADES = [
  "No opacity above 0.5 %",
  ...["under 25 %", "25 to 50 %", "50 to 75 %", "75 % or more"].map(
    (share) => `Opacity in ${share} of the worse lung`,
  ),
];
const DRAFT_NOTE = "The score and the densities follow when you save.";

const ml = (value, unit = "") => (value == null ? "withheld" : value.toFixed(0) + unit);
const involved = ([, part]) =>
  part.volume_ml == null ? "withheld" : percent(part.involved_percent);
const capitalised = (key) => key[0].toUpperCase() + key.slice(1).replace("_", " ");

export function figures(report, draft) {
  const element = h("div");
  const show = () => {
    const edited = draft?.status.edits > 0 && draft.status;
    fill(element, edited?.lungs ? ofDraft(edited) : ofReport(report));
  };
  draft?.listeners.push(show);
  show();
  return element;
}

function ofReport(report) {
  const { ct_grade: grade, ct_score: score, withheld } = report.severity;
  const cautions = [withheld, ...report.warnings].map(
    (text) => text && h("p", { class: "caution" }, text),
  );
  const others = report.segments?.filter(({ mask, parent }) => mask !== "lungs" && !parent) ?? [];
  const further = report.segments?.filter(({ parent }) => parent).slice(2) ?? [];
  return [
    panel(
      grade == null ? "No grade" : GRADES[grade],
      cautions,
      lungTable(report.lungs, [...further, ...others]),
    ),
    report.lobes &&
      panel(
        score == null ? "Lobes" : `CT severity score: ${score} of 25`,
        lobeTable(report.lobes, [["Score", ([, lobe]) => String(lobe.score ?? "none"), "number"]]),
        h("p", { class: "quiet" }, report.lobes_note),
      ),
  ];
}

function ofDraft({ lungs, lobes, ct_grade: grade }) {
  const fluid =
    lungs.total.effusion_ml == null
      ? []
      : [{ name: "Effusion", volume_ml: lungs.total.effusion_ml }];
  return [
    panel(
      grade == null ? "With your edits" : `With your edits: grade ${grade}`,
      lungTable(lungs, fluid),
      h("p", { class: "quiet" }, DRAFT_NOTE),
    ),
    lobes && panel("Lobes", lobeTable(lobes, [])),
  ];
}

function lungTable({ right, left, total }, segments) {
  const likely = ([, lung]) => lung.involved_range_percent.join(" to ");
  const volumes = [
    { name: "Ground glass", volume_ml: total.ground_glass_ml },
    { name: "Consolidation", volume_ml: total.consolidation_ml },
    ...segments,
  ];
  const hasRange = [right, left, total].every((lung) => lung.involved_range_percent);
  return [
    table(
      [
        ["Lung", ([name]) => name],
        ["Involved", involved, "number"],
        ...(hasRange ? [["Likely, %", likely, "number"]] : []),
        ["Volume, ml", ([, lung]) => ml(lung.volume_ml), "number"],
      ],
      Object.entries({ Right: right, Left: left, Both: total }),
    ),
    h(
      "p",
      { class: "quiet" },
      volumes.map(({ name, volume_ml }) => [`${name} ${ml(volume_ml, " ml")}`, h("br")]),
    ),
  ];
}

const lobeTable = (lobes, more) =>
  table(
    [["Lobe", ([key]) => capitalised(key)], ["Involved", involved, "number"], ...more],
    Object.entries(lobes),
  );
