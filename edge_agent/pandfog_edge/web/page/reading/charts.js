import { h } from "../dom.js";

const WIDTH = 300;
const STEPS = { ArrowUp: 1, ArrowDown: -1, PageUp: 10, PageDown: -10 };

/**
 * From the head at the top to the feet, each lung's share of opacity to its side. It moves the
 * viewer.
 */
export function profileChart({ profile, shape: [slices] }, viewer) {
  const [top, height, middle] = [18, 170, WIDTH / 2];
  const most = Math.max(
    10,
    ...profile.flatMap((level) => [level.right_percent, level.left_percent]),
  );
  const full = Math.ceil(most / 10) * 10;
  const y = (slice) => top + (1 - (slice + 1) / slices) * height;
  const bars = profile.flatMap((level) =>
    ["right", "left"].map((side) => {
      const width = ((level[`${side}_percent`] ?? 0) / full) * (middle - 2);
      return (
        width > 0 &&
        h("rect", {
          class: side,
          x: side === "right" ? middle - 2 - width : middle + 2,
          y: y(level.slice),
          width,
          height: height / profile.length + 0.3,
        })
      );
    }),
  );
  const cursor = h("line", { class: "cursor", x1: 0, x2: WIDTH });
  const jump = (event) => {
    const box = chart.getBoundingClientRect();
    if (event.buttons)
      viewer.moveTo(
        0,
        (1 - (((event.clientY - box.top) / box.width) * WIDTH - top) / height) * slices - 0.5,
      );
  };
  const onkeydown = (event) => {
    if (!STEPS[event.key]) return;
    event.preventDefault();
    viewer.moveTo(0, viewer.point[0] + STEPS[event.key]);
  };
  const chart = h(
    "svg",
    {
      viewBox: `0 0 ${WIDTH} ${top + height + 2}`,
      role: "slider",
      tabindex: 0,
      "aria-label": "Slice, by involvement",
      "aria-orientation": "vertical",
      "aria-valuemin": 0,
      "aria-valuemax": slices - 1,
      onpointerdown: jump,
      onpointermove: jump,
      onkeydown,
    },
    h("text", { x: 0, y: 11 }, `Right, to ${full} %`),
    h("text", { x: middle, y: 11, "text-anchor": "middle" }, "Head"),
    h("text", { x: WIDTH, y: 11, "text-anchor": "end" }, `Left, to ${full} %`),
    h("line", { class: "axis", x1: middle, x2: middle, y1: top, y2: top + height }),
    bars,
    cursor,
  );
  const follow = () => {
    for (const end of ["y1", "y2"]) cursor.setAttribute(end, y(viewer.point[0] - 0.5));
    chart.setAttribute("aria-valuenow", viewer.point[0]);
  };
  viewer.listeners.push(follow);
  follow();
  return chart;
}

/**
 * Involvement of both lungs by study date. A scan with no grade or no date can't be compared, and
 * is left out.
 */
export function trendChart(jobs) {
  const known = jobs
    .map((job) => job.finding)
    .filter((found) => found.ct_grade != null && Date.parse(found.study_date));
  if (known.length < 2) return null;
  const days = known.map((found) => Date.parse(found.study_date));
  const full = Math.ceil(Math.max(10, ...known.map((found) => found.total_percent)) / 10) * 10;
  const points = known.map((found, i) => [
    44 + ((days[i] - days[0]) / (days.at(-1) - days[0] || 1)) * (WIDTH - 52),
    88 - (80 * found.total_percent) / full,
  ]);
  return h(
    "svg",
    {
      viewBox: `0 0 ${WIDTH} 106`,
      role: "img",
      "aria-label": "Involvement over time, as in the table below",
    },
    [
      [8, full],
      [88, 0],
    ].map(([y, value]) => [
      h("line", { class: "axis", x1: 38, x2: WIDTH, y1: y, y2: y }),
      h("text", { x: 32, y: y + 4, "text-anchor": "end" }, `${value} %`),
    ]),
    h("text", { x: 38, y: 103 }, known[0].study_date),
    h("text", { x: WIDTH, y: 103, "text-anchor": "end" }, known.at(-1).study_date),
    h("polyline", { class: "line", points: points.join(" ") }),
    points.map(([cx, cy]) => h("circle", { class: "dot", cx, cy, r: 4 })),
  );
}
