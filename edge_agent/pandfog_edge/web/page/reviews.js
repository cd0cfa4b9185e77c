// How much readers change each model's results, month by month.

import { get } from "./api.js";
import { fill, h, panel, table } from "./dom.js";

const points = (value) => value?.toFixed(1);
const COLUMNS = [
  ["Month", (row) => row.month, "date"],
  ["Model", (row) => row.model.slice(0, 12)],
  ["Approved as it was", (row) => row.unchanged, "number"],
  ["Corrected", (row) => row.corrected, "number"],
  ["Rejected", (row) => row.rejected, "number"],
  ["Mean change", (row) => points(row.mean_change_points), "number"],
  ["Largest change", (row) => points(row.largest_change_points), "number"],
];
const NOTE = "A change is how far the involved percent of both lungs moved, in points, up or down.";

export async function showReviews(main, { signal }) {
  const rows = await get("/reviews", signal);
  fill(
    main,
    h("div", { class: "row spread" }, h("h1", {}, "Reviews")),
    panel(
      "What readers change",
      rows.length
        ? table(COLUMNS, rows)
        : h("p", {}, "No result has been approved or rejected yet."),
      h("p", { class: "quiet" }, NOTE),
    ),
  );
}
