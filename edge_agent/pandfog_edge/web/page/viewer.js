// Three planes through one point. The gateway draws each slice, so the first shows without waiting
// for the volume.

import { request } from "./api.js";
import { button, fill, h } from "./dom.js";

// The volume's axes run feet to head, front to back, and the patient's right to left.
const PLANES = [
  { name: "axial", axis: 0, across: 2, down: 1, sides: "RL" },
  { name: "coronal", axis: 1, across: 2, down: 0, sides: "RL" },
  { name: "sagittal", axis: 2, across: 1, down: 0, sides: "AP" },
];
const WINDOWS = ["Lung", "Mediastinum", "Bone"];
const CANVAS_SIDE = 1024;
const KEPT_PICTURES = 120;
const DRAG_PIXELS = 6;

export class Viewer {
  window = "lung";
  opacity = 0.8;
  listeners = [];
  #pictures = new Map();

  constructor(path, view, signal) {
    Object.assign(this, { path, view, signal });
    this.frame = view.body;
    const within = (axis, share) =>
      Math.floor(view.body[axis][0] * (1 - share) + view.body[axis][1] * share);
    const worst = view.profile.reduce((a, b) => (b.opacity_cm2 > a.opacity_cm2 ? b : a));
    this.point = [
      worst.opacity_cm2 ? worst.slice : within(0, 0.5),
      within(1, 0.62),
      within(2, 0.3),
    ];
    this.panes = PLANES.map((plane) => new Pane(this, plane));
    const presets = WINDOWS.map((name, number) =>
      button(name, () => choose(number), { "aria-pressed": String(!number) }),
    );
    const choose = (number) => {
      for (const preset of presets) preset.setAttribute("aria-pressed", preset === presets[number]);
      this.change({ window: WINDOWS[number].toLowerCase() });
    };
    const slider = h("input", {
      type: "range",
      max: 1,
      step: 0.05,
      value: this.opacity,
      oninput: () => this.change({ opacity: +slider.value }),
    });
    const whole = button(
      "Whole image",
      () => {
        const wanted = this.frame === view.body;
        whole.setAttribute("aria-pressed", wanted);
        this.change({ frame: wanted ? view.shape.map((size) => [0, size]) : view.body });
      },
      { "aria-pressed": "false" },
    );
    const onkeydown = (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      if (WINDOWS[event.key - 1]) choose(event.key - 1);
      if (event.key === "o") {
        slider.value = this.opacity ? 0 : 0.8;
        this.change({ opacity: +slider.value });
      }
    };
    const keys = Object.entries(view.legend).map(([name, colour]) => {
      const key = h("span", { class: "key" }, name);
      key.style.setProperty("--key", `rgb(${colour})`);
      return key;
    });
    this.element = h(
      "section",
      { "aria-label": "Viewer", onkeydown },
      h(
        "div",
        { class: "row tools" },
        h("div", { class: "row", role: "group", "aria-label": "Window" }, presets),
        h("label", {}, "Overlay", slider),
        whole,
      ),
      h(
        "div",
        { class: "planes" },
        this.panes.map((pane) => pane.element),
      ),
      h(
        "div",
        { class: "row legend" },
        keys,
        h(
          "span",
          { class: "optional" },
          "Scroll or drag to page, click to aim. Keys: arrows, 1 to 3, O.",
        ),
      ),
    );
    // The other planes need the whole volume read, which would hold up the first.
    this.panes[0].draw().then(() => this.change({}));
  }

  change(changes) {
    Object.assign(this, changes);
    for (const pane of this.panes) pane.draw();
    for (const listener of this.listeners) listener();
  }

  moveTo(axis, index) {
    this.point[axis] = Math.max(0, Math.min(this.view.shape[axis] - 1, Math.round(index)));
    this.change({});
  }

  picture(part) {
    const load = async () =>
      createImageBitmap(
        await (await request(`${this.path}/${part}`, { signal: this.signal })).blob(),
      );
    const picture =
      this.#pictures.get(part) ??
      load().catch((error) => {
        this.#pictures.delete(part);
        throw error;
      });
    this.#pictures.delete(part);
    this.#pictures.set(part, picture);
    if (this.#pictures.size > KEPT_PICTURES)
      this.#pictures.delete(this.#pictures.keys().next().value);
    return picture;
  }
}

class Pane {
  #busy = false;

  constructor(viewer, plane) {
    Object.assign(this, plane, { viewer });
    const { shape } = viewer.view;
    this.canvas = h("canvas", { role: "img", "aria-label": `The ${this.name} slice` });
    this.caption = h("span", { class: "caption" });
    this.slider = h("input", {
      type: "range",
      max: shape[this.axis] - 1,
      "aria-label": `${this.name} slice`,
      oninput: () => viewer.moveTo(this.axis, +this.slider.value),
    });
    const onwheel = (event) => {
      event.preventDefault();
      viewer.moveTo(this.axis, viewer.point[this.axis] - Math.sign(event.deltaY));
    };
    let start;
    const onpointerdown = (event) => {
      start = { y: event.clientY, index: viewer.point[this.axis] };
      event.currentTarget.setPointerCapture(event.pointerId);
    };
    const onpointermove = (event) => {
      const steps = start && Math.trunc((start.y - event.clientY) / DRAG_PIXELS);
      if (steps || start?.dragged)
        viewer.moveTo(this.axis, Object.assign(start, { dragged: true }).index + steps);
    };
    const onpointerup = (event) => {
      if (start && !start.dragged) this.aim(event);
      start = null;
      this.slider.focus({ preventScroll: true });
    };
    const sides = [
      h("span", { class: "near" }, this.sides[0]),
      h("span", { class: "far" }, this.sides[1]),
    ];
    const stage = h(
      "div",
      {
        class: "stage",
        onwheel,
        onpointerdown,
        onpointermove,
        onpointerup,
        onpointercancel: () => (start = null),
      },
      this.canvas,
      this.caption,
      sides,
    );
    this.element = h("div", { class: `plane ${this.name}` }, stage, this.slider);
  }

  aim(event) {
    const box = this.canvas.getBoundingClientRect();
    const scale = Math.min(box.width / this.canvas.width, box.height / this.canvas.height);
    const x = 0.5 + (event.clientX - box.left - box.width / 2) / (scale * this.canvas.width);
    const y = 0.5 + (event.clientY - box.top - box.height / 2) / (scale * this.canvas.height);
    for (const [axis, share] of [
      [this.across, x],
      [this.down, this.down ? y : 1 - y],
    ]) {
      const [first, end] = this.viewer.frame[axis];
      this.viewer.moveTo(axis, first + share * (end - first) - 0.5);
    }
  }

  /**
   * A slice, its overlay and its caption change together. Slices passed over meanwhile are never
   * fetched.
   */
  async draw() {
    const { viewer } = this;
    this.slider.value = viewer.point[this.axis];
    if (this.#busy) return;
    this.#busy = true;
    try {
      for (let index, window; index !== viewer.point[this.axis] || window !== viewer.window; ) {
        [index, window] = [viewer.point[this.axis], viewer.window];
        this.paint(
          index,
          ...(await Promise.all(
            [`image?window=${window}`, "overlay"].map((part) =>
              viewer.picture(`${this.name}/${index}/${part}`),
            ),
          )),
        );
      }
    } finally {
      this.#busy = false;
    }
  }

  paint(index, image, overlay) {
    const { point, view, opacity, frame } = this.viewer;
    const axes = [this.across, this.down];
    const span = (axis) => frame[axis][1] - frame[axis][0];
    const sides = axes.map((axis) => span(axis) * view.spacing_mm[axis]);
    const [width, height] = sides.map((side) =>
      Math.ceil((side * CANVAS_SIDE) / Math.max(...sides)),
    );
    const pen = Object.assign(this.canvas, { width, height }).getContext("2d");
    const [zoomX, zoomY] = [width / span(this.across), height / span(this.down)];
    const place = [
      -frame[this.across][0] * zoomX,
      -frame[this.down][0] * zoomY,
      view.shape[this.across] * zoomX,
      view.shape[this.down] * zoomY,
    ];
    pen.drawImage(image, ...place);
    pen.globalAlpha = opacity;
    pen.drawImage(overlay, ...place);
    const [x, y] = axes.map((axis) => (point[axis] + 0.5 - frame[axis][0]) / span(axis));
    const [tick, row] = [CANVAS_SIDE / 30, (this.down ? y : 1 - y) * height];
    Object.assign(pen, { globalAlpha: 1, fillStyle: "#d66bff" });
    for (const top of [0, height - tick]) pen.fillRect(x * width - 1.5, top, 3, tick);
    for (const left of [0, width - tick]) pen.fillRect(left, row - 1.5, tick, 3);
    const count = view.shape[this.axis];
    const plane = this.name[0].toUpperCase() + this.name.slice(1);
    const caption = `${plane} ${this.axis ? index + 1 : count - index} of ${count}`;
    fill(this.caption, caption);
    this.slider.setAttribute("aria-valuetext", caption);
    this.canvas.dataset.slice = index;
  }
}
