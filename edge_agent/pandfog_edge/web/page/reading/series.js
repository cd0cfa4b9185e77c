// Which of the series that were sent was measured, and measuring another.

import { get } from "../api.js";
import { button, fill, h, table } from "../dom.js";

/** The list is fetched only when it is opened, since the gateway must read every header again. */
export function seriesList(path, signal, redo) {
  const list = h("div", {}, h("p", { class: "quiet" }, "Reading the headers."));
  const action = (series) =>
    series.measured
      ? h("strong", {}, "Measured")
      : redo && button("Measure", () => redo(series.name));
  const facts = ({ slices, step_mm, kernel, is_axial }) =>
    [`${slices} at ${step_mm} mm`, kernel, !is_axial && "not axial"].filter(Boolean).join(", ");
  const ontoggle = async () => {
    if (!element.open) return;
    const sent = await get(`${path}/series`, signal);
    const columns = [
      ["Series", (series) => series.name],
      ["Slices", facts],
      ["Use", action],
    ];
    fill(
      list,
      sent.length ? table(columns, sent) : h("p", {}, "The scan has no CT series in DICOM."),
    );
  };
  const element = h("details", { class: "panel", ontoggle }, h("summary", {}, "Series sent"), list);
  return element;
}
