// Elements are built here and nowhere else, and strings become text nodes: no name can turn into
// markup.

const SVG = new Set(["svg", "rect", "line", "text", "circle", "polyline"]);

/** @returns {any} */
export function h(tag, attributes = {}, ...children) {
  const element = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value, { passive: false });
    else if (value !== false && value != null)
      element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

/** As `fill`, and the keyboard stays on the element with the same `data-key`. */
export function refill(element, ...children) {
  const key =
    element.contains(document.activeElement) && document.activeElement.getAttribute("data-key");
  fill(element, ...children);
  if (key) element.querySelector(`[data-key="${key}"]`)?.focus({ preventScroll: true });
}

/** Each column is its title, its cell for a row, and perhaps a class. */
export function table(columns, rows) {
  const head = h(
    "tr",
    {},
    columns.map(([title, , style]) => h("th", { scope: "col", class: style }, title)),
  );
  const body = rows.map((row) =>
    h(
      "tr",
      {},
      columns.map(([, cell, style]) => h("td", { class: style }, cell(row))),
    ),
  );
  return h("table", {}, h("thead", {}, head), h("tbody", {}, body));
}

export const panel = (title, ...children) =>
  h("section", { class: "panel", tabindex: 0, "aria-label": title }, h("h2", {}, title), children);
export const button = (label, onclick, more) =>
  h("button", { type: "button", onclick, ...more }, label);
export const field = (label, attributes) =>
  h("label", {}, label, h("input", { required: true, ...attributes }));

export function form(attributes, onsubmit, ...children) {
  const submit = (event) => {
    event.preventDefault();
    return onsubmit(new FormData(event.target));
  };
  return h("form", { method: "post", ...attributes, onsubmit: submit }, children);
}

/** A label with a list to choose from. Each option is its value and its text. */
export function select(label, options, chosen = "", onchange = () => {}) {
  const items = options.map(([value, text]) =>
    h("option", { value, selected: value === chosen }, text),
  );
  return h("label", {}, label, h("select", { onchange }, items));
}

/** Buttons of which one is pressed, at first the first. */
export function toggles(label, names, onchoose) {
  const choose = (name) => {
    for (const it of buttons) it.ariaPressed = String(it.textContent === name);
    onchoose(name);
  };
  const buttons = names.map((name, i) =>
    button(name, () => choose(name), { "aria-pressed": String(!i) }),
  );
  return h("div", { class: "row", role: "group", "aria-label": label }, buttons);
}

/** Show a message at the foot of the window, in place of the last one. */
export function notify(text) {
  const notices = document.querySelector("#notices");
  if (notices.firstChild?.firstChild.textContent !== text)
    fill(
      notices,
      h(
        "p",
        {},
        h("span", {}, text),
        button("Dismiss", () => dismissNotices()),
      ),
    );
}

/** Take the message away, or only if it has this text. */
export function dismissNotices(text = null) {
  const notices = document.querySelector("#notices");
  if (!text || notices.firstChild?.firstChild.textContent === text) fill(notices);
}
