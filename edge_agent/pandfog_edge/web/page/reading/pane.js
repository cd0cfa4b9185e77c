// One plane of one scan. Cornerstone draws the slice, and a canvas over it has the outlines.

import { request } from "../api.js";
import { fill, h } from "../dom.js";
import { cache, Enums, imageLoader } from "../vendor/cornerstone.js";
import { followPointer } from "./pointer.js";
import { imageId } from "./slices.js";

// The volume's axes run feet to head, front to back, and the patient's right to left.
export const PLANES = [
  { name: "axial", axis: 0, across: 2, down: 1, sides: "RL" },
  { name: "coronal", axis: 1, across: 2, down: 0, sides: "RL" },
  { name: "sagittal", axis: 2, across: 1, down: 0, sides: "AP" },
];
const TICK = 14;

export class Pane {
  /** The brush's path while it is drawn, and the point under the pointer, in voxels. */
  stroke = null;
  hover = null;
  #shown = null;
  #busy = false;

  /** `scan` has a job's `path`, its `view`, the `point` aimed at, and the `query` for its masks. */
  constructor(viewer, scan, plane, title = "") {
    this.viewer = viewer;
    this.scan = scan;
    this.plane = plane;
    this.title = title;
    const { shape, spacing_mm } = scan.view;
    this.sizeMm = [plane.across, plane.down].map((axis) => shape[axis] * spacing_mm[axis]);
    this.image = h("div", { class: "image" });
    this.outlines = h("canvas", { class: "outlines", role: "img", "aria-label": this.#label() });
    this.caption = h("span", { class: "caption" });
    this.reading = h("span", { class: "density" });
    this.slider = h("input", {
      type: "range",
      max: shape[plane.axis] - 1,
      "aria-label": this.#label(),
      oninput: () => this.moveTo(+this.slider.value),
    });
    const [near, far] = plane.sides;
    const sides = [h("span", { class: "near" }, near), h("span", { class: "far" }, far)];
    const parts = [this.image, this.outlines, this.caption, this.reading, sides];
    this.stage = h("div", { class: "stage" }, parts);
    this.element = h(
      "div",
      { class: `plane ${title ? "earlier" : plane.name}` },
      this.stage,
      this.slider,
    );
    followPointer(this);
  }

  #label = () => `${this.title && "other "}${this.plane.name} slice`;

  get index() {
    return this.scan.point[this.plane.axis];
  }

  moveTo(index) {
    this.viewer.moveTo(this.plane.axis, index, this.scan);
  }

  /** Call this once the pane is on the page. */
  attach(engine) {
    const viewportId = `${this.title}${this.plane.name}`;
    engine.enableElement({ viewportId, element: this.image, type: Enums.ViewportType.STACK });
    this.viewport = engine.getViewport(viewportId);
    this.image.addEventListener(Enums.Events.IMAGE_RENDERED, () => this.drawOutlines());
  }

  /** A slice, its outlines and its caption change together. Slices passed over are never fetched. */
  async update() {
    this.slider.value = this.index;
    if (this.#busy) return;
    this.#busy = true;
    try {
      while (this.index !== this.#shown?.index || this.scan.query !== this.#shown.query)
        await this.#show(this.index, this.scan.query);
    } finally {
      this.#busy = false;
    }
    const [lower, upper] = this.viewer.window;
    this.viewport.setProperties({ voiRange: { lower, upper } });
    this.viewport.render();
  }

  async #show(index, query) {
    const path = `${this.scan.path}/view/${this.plane.name}/${index}`;
    const id = imageId(`${path}/hu`, this.sizeMm);
    const [image, overlay] = await Promise.all([
      cache.getImage(id) ?? imageLoader.loadImage(id),
      request(`${path}/overlay?full=true&${query}`, { signal: this.viewer.signal })
        .then((response) => response.blob())
        .then(createImageBitmap),
    ]);
    this.viewer.signal.throwIfAborted();
    const isFirst = !this.#shown;
    if (isFirst) await this.viewport.setStack([id]);
    else this.viewport.renderImageObject(image);
    this.#shown?.overlay.close();
    this.#shown = { index, query, image, overlay };
    if (isFirst) this.fit();
    const { axis, name } = this.plane;
    const count = this.scan.view.shape[axis];
    const caption = `${name[0].toUpperCase()}${name.slice(1)} ${axis ? index + 1 : count - index} of ${count}`;
    fill(this.caption, this.title && `${this.title} · `, caption);
    this.slider.setAttribute("aria-valuetext", caption);
    const [lower, upper] = this.viewer.window;
    this.viewport.setProperties({ voiRange: { lower, upper } });
    this.viewport.render();
  }

  /** Zoom and pan so that the body fills the pane. */
  fit() {
    if (!this.#shown) return;
    this.viewport.resetCamera();
    const corners = [0, 1].map((end) => this.scan.view.body.map((ends) => ends[end] - 0.5));
    const [first, last] = corners.map((corner) => this.toCanvas(corner));
    const { clientWidth, clientHeight } = this.image;
    const room = [clientWidth, clientHeight].map((side, i) => side / Math.abs(last[i] - first[i]));
    this.pan([(clientWidth - first[0] - last[0]) / 2, (clientHeight - first[1] - last[1]) / 2]);
    this.zoom(Math.min(...room));
  }

  zoom(factor) {
    if (!this.#shown) return;
    this.viewport.setZoom(Math.min(60, Math.max(0.05, this.viewport.getZoom() * factor)));
    this.viewport.render();
  }

  pan([right, down]) {
    const { clientWidth, clientHeight } = this.image;
    const focalPoint = this.viewport.canvasToWorld([
      clientWidth / 2 - right,
      clientHeight / 2 - down,
    ]);
    this.viewport.setCamera({ focalPoint });
    this.viewport.render();
  }

  /** Where a voxel's middle lies on the canvas. Planes other than the axial have the head on top. */
  toCanvas(voxel) {
    const { across, down } = this.plane;
    const [x, y] = [across, down].map((axis) => (voxel[axis] + 0.5) / this.scan.view.shape[axis]);
    return this.viewport.worldToCanvas([
      x * this.sizeMm[0],
      (down ? y : 1 - y) * this.sizeMm[1],
      0,
    ]);
  }

  /** The voxel of the slice on screen that is under a pointer, or null before there is one. */
  voxelAt(event) {
    if (!this.#shown) return null;
    const box = this.image.getBoundingClientRect();
    const world = this.viewport.canvasToWorld([event.clientX - box.left, event.clientY - box.top]);
    const [x, y] = this.sizeMm.map((side, i) => world[i] / side);
    const { axis, across, down } = this.plane;
    const { shape } = this.scan.view;
    const voxel = [0, 0, 0];
    voxel[axis] = this.#shown.index;
    voxel[across] = x * shape[across] - 0.5;
    voxel[down] = (down ? y : 1 - y) * shape[down] - 0.5;
    return voxel.map((place) => Math.round(place * 10) / 10);
  }

  #hounsfield(voxel) {
    const { image } = this.#shown;
    const { across, down } = this.plane;
    const [x, y] = [across, down].map((axis) => (voxel[axis] + 0.5) / this.scan.view.shape[axis]);
    if (Math.min(x, y) <= 0 || Math.max(x, y) >= 1) return "";
    const row = Math.floor((down ? y : 1 - y) * image.rows);
    return `${image.getPixelData()[row * image.columns + Math.floor(x * image.columns)]} HU`;
  }

  drawOutlines() {
    if (!this.#shown) return;
    const { clientWidth: width, clientHeight: height } = this.image;
    const size = { width: width * devicePixelRatio, height: height * devicePixelRatio };
    const pen = Object.assign(this.outlines, size).getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    const [left, top] = this.viewport.worldToCanvas([0, 0, 0]);
    const [right, bottom] = this.viewport.worldToCanvas([...this.sizeMm, 0]);
    Object.assign(pen, { globalAlpha: this.viewer.opacity, imageSmoothingEnabled: false });
    pen.drawImage(this.#shown.overlay, left, top, right - left, bottom - top);
    Object.assign(pen, { globalAlpha: 1, fillStyle: "#d66bff", strokeStyle: "#d66bff" });
    const [x, y] = this.toCanvas(this.scan.point);
    for (const start of [0, height - TICK]) pen.fillRect(x - 1, start, 2, TICK);
    for (const start of [0, width - TICK]) pen.fillRect(start, y - 1, TICK, 2);
    const radius = ((this.viewer.toolFor(this)?.radiusMm ?? 0) * (right - left)) / this.sizeMm[0];
    if (radius && this.hover) {
      const [across, down] = this.toCanvas(this.hover);
      pen.arc(across, down, radius, 0, 2 * Math.PI);
      pen.stroke();
    }
    if (this.stroke) {
      Object.assign(pen, {
        lineWidth: 2 * radius,
        lineCap: "round",
        lineJoin: "round",
        globalAlpha: 0.4,
      });
      pen.beginPath();
      for (const voxel of [this.stroke[0], ...this.stroke]) pen.lineTo(...this.toCanvas(voxel));
      pen.stroke();
    }
    fill(this.reading, this.hover && this.#hounsfield(this.hover));
    this.outlines.dataset.slice = this.#shown.index;
  }
}
