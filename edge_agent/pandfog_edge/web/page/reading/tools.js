// The tools that correct the outlines: a click on a whole region, a brush and an eraser.

import { button, h, select, toggles } from "../dom.js";
import { onKeys } from "./keys.js";

const KEYS = { Look: "Escape", Region: "r", Brush: "b", Eraser: "e" };
const LESIONS = ["ground_glass", "consolidation"];
const REMOVALS = ["clear", "nothing"];

export function correctionTools(viewer, draft, signal) {
  const targets = Object.entries(draft.status.targets);
  const among = (wanted) => targets.filter(([key]) => wanted(key));
  const choices = {
    Region: select("becomes", targets, "clear"),
    Brush: select(
      "paints",
      among((key) => !REMOVALS.includes(key)),
      LESIONS[0],
    ),
    Eraser: select(
      "leaves",
      among((key) => REMOVALS.includes(key)),
      "clear",
    ),
  };
  const number = (label, more) => h("input", { type: "number", "aria-label": label, ...more });
  const radius = number("Radius, mm", { min: 1, max: 50, value: 6, oninput: () => choose(chosen) });
  radius.addEventListener("change", () => resize(0)());
  const ends = ["Lowest HU", "Highest HU"].map((label) =>
    number(label, { step: 10, placeholder: "any" }),
  );
  const inLungs = h("input", { type: "checkbox", checked: true });
  const staysIn = h("label", {}, inLungs, "Stay in the lung");
  const brush = h(
    "div",
    { class: "row" },
    h("label", {}, "Radius, mm", radius),
    h("span", { class: "row" }, "HU", ends[0], "to", ends[1]),
    staysIn,
  );
  let chosen = "Look";

  function choose(name) {
    chosen = name;
    for (const [tool, choice] of Object.entries(choices)) choice.hidden = tool !== name;
    brush.hidden = name !== "Brush" && name !== "Eraser";
    staysIn.hidden = name !== "Brush";
    const radiusMm = brush.hidden ? 0 : Math.min(50, Math.max(1, +radius.value));
    const use = (path) => {
      const to = choices[name].control.value;
      if (!radiusMm) return draft.add({ tool: "region", to, at: path[0] });
      const [low, high] = ends.map((end) => (end.value ? Math.round(end.value) : null));
      const hu = (low ?? high) == null ? null : [low ?? -32768, high ?? 32767];
      const within_lungs = inLungs.checked && name === "Brush" && !/_(lung|effusion)$/.test(to);
      return draft.add({ tool: "brush", to, path, radius_mm: radiusMm, hu, within_lungs });
    };
    viewer.change({ tool: name === "Look" ? null : { radiusMm, use } });
  }

  const tools = toggles("Tool", Object.keys(KEYS), choose);
  const resize = (mm) => () => {
    radius.value = Math.min(50, Math.max(1, +radius.value + mm));
    choose(chosen);
  };
  const undo = button("Undo", draft.undo);
  const follow = () => (undo.disabled = !draft.edits);
  draft.listeners.push(follow);
  follow();
  choose(chosen);
  onKeys(signal, {
    ...Object.fromEntries(
      Object.values(KEYS).map((key, i) => [key, () => tools.children[i].click()]),
    ),
    "[": resize(-1),
    "]": resize(1),
    "Control+z": draft.undo,
  });
  return h("div", { class: "row tools" }, tools, undo, Object.values(choices), brush);
}
