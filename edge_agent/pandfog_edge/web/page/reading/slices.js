// Gives Cornerstone the gateway's slices. An image's id is "pandfog:", its size in mm, and its path.

import { request } from "../api.js";
import {
  cache,
  getConfiguration,
  imageLoader,
  metaData,
  setConfiguration,
  setUseCPURendering,
} from "../vendor/cornerstone.js";

const KEPT_BYTES = 100e6;

// Three flat planes need no graphics card, and this way every client draws them alike.
setUseCPURendering(true);
// Its badge for images that it has itself reduced needs an inline style, which the page forbids.
// It is given whole slices, and never reduces them.
setConfiguration({ ...getConfiguration(), dangerouslyDisableFidelityIndicator: true });
cache.setMaxCacheSize(KEPT_BYTES);
metaData.addProvider((type) => (type === "generalSeriesModule" ? { modality: "CT" } : undefined));
imageLoader.registerImageLoader("pandfog", (imageId) => ({ promise: load(imageId) }));

export const imageId = (path, sizeMm) => ["pandfog", ...sizeMm, path].join(":");

/** The next person to use this browser must not find the pixels. */
export const forgetSlices = () => cache.purgeCache();

async function load(id) {
  const [, widthMm, heightMm, path] = id.split(":");
  const response = await request(path);
  const scalarData = new Int16Array(await response.arrayBuffer());
  const columns = Number(response.headers.get("X-Columns"));
  const rows = scalarData.length / columns;
  const spacing = /** @type {[number, number]} */ ([+widthMm / columns, +heightMm / rows]);
  return imageLoader.createAndCacheLocalImage(id, {
    scalarData,
    dimensions: [columns, rows],
    spacing,
  });
}
