// Keys that work anywhere on a result's screen, with no click first.

const TYPED_IN = "textarea, input:not([type=range], [type=checkbox])";

/** `actions` has a function for each key, which is written like "o", "ArrowUp" or "Control+z". */
export function onKeys(signal, actions) {
  const onkeydown = (event) => {
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
    const action = actions[event.ctrlKey || event.metaKey ? `Control+${key}` : key];
    const slides =
      key.length > 1 && key !== "Escape" && event.target.matches("[type=range], select");
    if (!action || event.altKey || event.defaultPrevented || slides) return;
    if (event.target.matches(TYPED_IN)) return;
    event.preventDefault();
    action();
  };
  document.addEventListener("keydown", onkeydown, { signal });
}
