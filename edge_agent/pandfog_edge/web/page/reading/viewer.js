// Three planes through one point, and the same level of an earlier scan beside them if asked for.

import { get } from "../api.js";
import { button, h, toggles } from "../dom.js";
import { RenderingEngine } from "../vendor/cornerstone.js";
import { onKeys } from "./keys.js";
import { Pane, PLANES } from "./pane.js";
import { forgetSlices } from "./slices.js";

const WINDOWS_HU = { Lung: [-1350, 150], Mediastinum: [-160, 240], Bone: [-450, 1050] };
const ZOOM_STEP = 1.3;
const HELP =
  "Scroll or drag to page, click to aim, drag with the right button to pan. " +
  "Keys: arrows, 1 to 3, O, + and -, F.";

/** The scan that was last open, so that saving a version keeps the reader's place. */
let last = {};

export class Viewer {
  window = WINDOWS_HU.Lung;
  opacity = 0.8;
  listeners = [];
  /** What a click or a drag does in place of aiming: `use(path)`, and a brush's `radiusMm`. */
  tool = null;
  earlier = null;
  #engine = new RenderingEngine();

  /** `query` says which masks to show. */
  constructor(path, view, query, signal) {
    this.signal = signal;
    this.scan = { path, view, query, point: last.path === path ? last.point : startingPoint(view) };
    last = this.scan;
    this.panes = PLANES.map((plane) => new Pane(this, this.scan, plane));
    this.active = this.panes[0];
    const presets = toggles("Window", Object.keys(WINDOWS_HU), (name) =>
      this.change({ window: WINDOWS_HU[name] }),
    );
    const slider = h("input", {
      type: "range",
      max: 1,
      step: 0.05,
      value: this.opacity,
      oninput: () => this.change({ opacity: +slider.value }),
    });
    const page = (steps) => () => this.active.moveTo(this.active.index + steps);
    const zoom = (factor) => () => this.active.zoom(factor);
    const fit = () => {
      for (const pane of this.panes) pane.fit();
    };
    onKeys(signal, {
      ...Object.fromEntries([...presets.children].map((it, i) => [i + 1, () => it.click()])),
      ArrowUp: page(1),
      ArrowDown: page(-1),
      PageUp: page(10),
      PageDown: page(-10),
      "+": zoom(ZOOM_STEP),
      "=": zoom(ZOOM_STEP),
      "-": zoom(1 / ZOOM_STEP),
      f: fit,
      o: () => {
        slider.value = this.opacity ? 0 : 0.8;
        this.change({ opacity: +slider.value });
      },
    });
    this.tools = h(
      "div",
      { class: "row tools" },
      presets,
      h("label", {}, "Overlay", slider),
      button("Zoom in", zoom(ZOOM_STEP)),
      button("Zoom out", zoom(1 / ZOOM_STEP)),
      button("Fit", fit),
    );
    this.planes = h(
      "div",
      { class: "planes" },
      this.panes.map((pane) => pane.element),
    );
    const legend = h(
      "div",
      { class: "row legend" },
      keysOf(view.legend),
      h("span", { class: "optional" }, HELP),
    );
    this.element = h("section", { "aria-label": "Viewer" }, this.tools, this.planes, legend);
    const resizing = new ResizeObserver(() => {
      this.#engine.resize(true, false);
      fit();
    });
    resizing.observe(this.panes[0].stage);
    signal.addEventListener("abort", () => {
      resizing.disconnect();
      this.#engine.destroy();
      forgetSlices();
    });
  }

  get point() {
    return this.scan.point;
  }

  /** Call this once the viewer is on the page. The other planes would hold the first one up. */
  async start() {
    for (const pane of this.panes) pane.attach(this.#engine);
    await this.panes[0].update();
    this.change({});
  }

  change(changes) {
    Object.assign(this, changes);
    for (const pane of this.panes) if (pane.viewport) pane.update();
    for (const listener of this.listeners) listener();
  }

  showMasks(query) {
    this.scan.query = query;
    this.change({});
  }

  /** Edits are for this scan, never for the earlier one. */
  toolFor(pane) {
    return pane.scan === this.scan ? this.tool : null;
  }

  aim(voxel, scan) {
    for (const [axis, index] of voxel.entries()) this.moveTo(axis, index, scan);
  }

  /** The earlier scan follows this one, and can be paged by itself to match the levels. */
  moveTo(axis, index, scan = this.scan) {
    const before = scan.point[axis];
    scan.point[axis] = within(scan.view, axis, index);
    const { earlier } = this;
    if (earlier && axis === 0) {
      const share = (scan.point[0] - before) / lungLength(scan.view);
      earlier.level += share * lungLength(earlier.view);
      earlier.point[0] = within(earlier.view, 0, earlier.level);
    }
    this.change({});
  }

  /** Show another job's scan beside this one, or none for null. */
  async compareWith(job) {
    const path = job && `/jobs/${job.job}`;
    const view = job && (await get(`${path}/view`, this.signal));
    if (this.earlier) {
      const pane = this.panes.pop();
      this.#engine.disableElement(pane.viewport.id);
      pane.element.remove();
      [this.earlier, this.active] = [null, this.panes[0]];
    }
    this.planes.classList.toggle("comparing", Boolean(job));
    if (!job) return;
    const share = (this.point[0] - lungEnds(this.scan.view)[0]) / lungLength(this.scan.view);
    const level = lungEnds(view)[0] + share * lungLength(view);
    const point = startingPoint(view).with(0, within(view, 0, level));
    this.earlier = { path, view, point, level, query: `version=${job.version}` };
    const pane = new Pane(this, this.earlier, PLANES[0], job.finding.study_date || "Undated");
    this.panes.push(pane);
    this.planes.prepend(pane.element);
    pane.attach(this.#engine);
    this.planes.scrollIntoView({ block: "nearest" });
    await pane.update();
  }
}

const within = (view, axis, index) =>
  Math.max(0, Math.min(view.shape[axis] - 1, Math.round(index)));

function lungEnds({ profile, shape }) {
  const levels = profile.filter((level) => (level.right_percent ?? level.left_percent) != null);
  return levels.length ? [levels[0].slice, levels.at(-1).slice + 1] : [0, shape[0]];
}

const lungLength = (view) => lungEnds(view)[1] - lungEnds(view)[0];

/** The slice with the most opacity, and a point at the back of the right lung. */
function startingPoint({ body, profile }) {
  const at = (axis, share) => Math.floor(body[axis][0] * (1 - share) + body[axis][1] * share);
  const worst = profile.reduce((a, b) => (b.opacity_cm2 > a.opacity_cm2 ? b : a));
  return [worst.opacity_cm2 ? worst.slice : at(0, 0.5), at(1, 0.62), at(2, 0.3)];
}

function keysOf(legend) {
  return Object.entries(legend).map(([name, colour]) => {
    const key = h("span", { class: "key" }, name);
    key.style.setProperty("--key", `rgb(${colour})`);
    return key;
  });
}
