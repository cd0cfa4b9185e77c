// Where scans are dropped or chosen. Uploads go on while other screens are shown.

import { get, pause, upload } from "./api.js";
import { button, fill, h } from "./dom.js";

const WHOLE_SCAN = /\.(zip|tar|tar\.gz|tgz|nii|nii\.gz|nrrd|mha)$/i;
const RETRY_MS = 2000;
const uploads = h("div", { "aria-live": "polite" });
/** The scans that the gateway has not yet taken. Each waits for the person who chose it. */
const waiting = [];
let [sender, sending] = [null, false];

addEventListener("beforeunload", (event) => waiting.length && event.preventDefault());

export const waitingUploads = () => waiting.length;

/** Say who is signed in, or null. Their scans go on, and nobody else's names are shown. */
export function uploadAs(name) {
  if (name === sender) return;
  sender = name;
  fill(
    uploads,
    waiting.filter((scan) => scan.sender === name).map((scan) => scan.line),
  );
  sendWaiting();
}

export function dropTarget() {
  const urgent = h("input", { type: "checkbox" });
  const take = (files) => {
    for (const scan of scansIn(files)) sendScan(scan, urgent.checked);
  };
  const chooser = (label, kind) => {
    const onchange = () => {
      take([...input.files].map((file) => [file.webkitRelativePath || file.name, file]));
      input.value = "";
    };
    const input = h("input", { type: "file", hidden: true, [kind]: true, onchange });
    return [input, button(label, () => input.click())];
  };
  const ondrop = async (event) => {
    target.classList.remove("over");
    const entries = [...event.dataTransfer.items]
      .map((item) => item.webkitGetAsEntry() ?? item.getAsFile())
      .filter(Boolean);
    take((await Promise.all(entries.map(filesUnder))).flat());
  };
  const target = h(
    "section",
    {
      class: "panel drop",
      "aria-label": "Send scans",
      ondrop,
      ondragover: () => target.classList.add("over"),
      ondragleave: () => target.classList.remove("over"),
    },
    h(
      "div",
      { class: "row" },
      "Drop a DICOM folder, an archive or a volume file here",
      chooser("Choose a folder", "webkitdirectory"),
      chooser("Choose files", "multiple"),
      h("label", {}, urgent, "Urgent"),
    ),
    uploads,
  );
  return target;
}

/**
 * Each archive and volume file is a scan, wherever it lies. So are the other files of each folder,
 * and the loose ones.
 */
function scansIn(files) {
  const scans = new Map();
  for (const entry of files) {
    const [top, below] = entry[0].split("/");
    const whole = WHOLE_SCAN.test(entry[0]);
    const key = whole ? entry[0] : below ? top : "";
    if (entry[1].name.startsWith(".")) continue;
    if (!scans.has(key)) scans.set(key, []);
    scans.get(key).push(whole ? [entry[0].replaceAll("/", " "), entry[1]] : entry);
  }
  return [...scans.values()];
}

async function filesUnder(entry) {
  if (entry instanceof File) return [[entry.name, entry]];
  if (entry.isFile)
    return [[entry.fullPath.slice(1), await new Promise((...ends) => entry.file(...ends))]];
  const reader = entry.createReader();
  const found = [];
  const readSome = () => new Promise((...ends) => reader.readEntries(...ends));
  for (let some = await readSome(); some.length; some = await readSome()) {
    found.push(...(await Promise.all(some.map(filesUnder))).flat());
  }
  return found;
}

function sendScan(files, urgent) {
  const name = files[0][0].split("/")[0];
  const bar = h("progress", { value: 0, "aria-label": `Upload of ${name}` });
  const line = uploads.appendChild(h("p", { class: "row" }, name, bar));
  waiting.push({ files, urgent, name, bar, line, sender });
  sendWaiting();
}

async function sendWaiting() {
  const scan = waiting.find((it) => it.sender === sender);
  if (sending || !scan) return;
  sending = true;
  const { files, urgent, name, bar, line } = scan;
  try {
    await upload(files, urgent, (share) => (bar.value = share));
    line.remove();
  } catch (error) {
    bar.value = 0;
    // The gateway cuts a large upload off when the sign-in has expired, so its refusal is not seen.
    const session = await get("/login").catch(() => null);
    if (session?.name !== scan.sender) {
      if (session) dispatchEvent(new Event("signedout"));
      await pause(RETRY_MS);
      sending = false;
      return sendWaiting();
    }
    fill(
      line,
      h("span", { class: "alarm" }, `${name} was not taken. ${error.message}`),
      button("Dismiss", () => line.remove()),
    );
  }
  waiting.splice(waiting.indexOf(scan), 1);
  sending = false;
  return sendWaiting();
}
