// What the mouse, a pen or a finger does in a pane.

const DRAG_PIXELS = 6;
const LONGEST_PATH = 400;
const ZOOM_PER_NOTCH = 1.15;

export function followPointer(pane) {
  const { stage, viewer } = pane;
  let drag = null;
  const on = (kind, listener) => stage.addEventListener(kind, listener, { passive: false });

  on("wheel", (event) => {
    event.preventDefault();
    if (event.ctrlKey) pane.zoom(ZOOM_PER_NOTCH ** -Math.sign(event.deltaY));
    else pane.moveTo(pane.index - Math.sign(event.deltaY));
  });
  on("contextmenu", (event) => event.preventDefault());
  on("pointerdown", (event) => {
    const voxel = pane.voxelAt(event);
    if (!voxel) return;
    stage.setPointerCapture(event.pointerId);
    const pans = event.button !== 0 || event.shiftKey;
    drag = { x: event.clientX, y: event.clientY, index: pane.index, pans, moved: false };
    if (!pans && viewer.toolFor(pane)?.radiusMm) pane.stroke = [voxel];
    pane.drawOutlines();
  });
  on("pointermove", (event) => {
    viewer.active = pane;
    pane.hover = pane.voxelAt(event);
    if (drag?.pans) {
      pane.pan([event.clientX - drag.x, event.clientY - drag.y]);
      Object.assign(drag, { x: event.clientX, y: event.clientY });
    } else if (pane.stroke) {
      if (pane.stroke.push(pane.hover) >= LONGEST_PATH) {
        viewer.toolFor(pane)?.use(pane.stroke);
        pane.stroke = [pane.hover];
      }
    } else if (drag) {
      const steps = Math.trunc((drag.y - event.clientY) / DRAG_PIXELS);
      drag.moved ||= steps !== 0;
      if (drag.moved) pane.moveTo(drag.index + steps);
    }
    pane.drawOutlines();
  });
  on("pointerup", (event) => {
    if (drag && !drag.pans && !drag.moved) {
      const [tool, voxel] = [viewer.toolFor(pane), pane.voxelAt(event)];
      if (tool) tool.use(pane.stroke ?? [voxel]);
      else viewer.aim(voxel, pane.scan);
    }
    drag = pane.stroke = null;
  });
  on("pointercancel", () => (drag = pane.stroke = null));
  on("pointerleave", () => {
    pane.hover = null;
    pane.drawOutlines();
  });
}
