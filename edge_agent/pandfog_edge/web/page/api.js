// Calls to the gateway. A refusal is thrown with its cause, and shown by app.js.

const OWN_PAGE = { "X-Pandfog-Page": "1" };
const RETRY_MS = 3000;
const UNREACHABLE = "The gateway does not answer. What is on screen may be out of date.";

export async function request(path, { method = "GET", body, signal } = {}) {
  const headers = { ...OWN_PAGE, ...(body && { "Content-Type": "application/json" }) };
  const response = await fetch(path, {
    method,
    headers,
    signal,
    body: body && JSON.stringify(body),
  }).catch((error) => {
    throw signal?.aborted ? error : new Error(UNREACHABLE);
  });
  if (!response.ok) throw refusal(response.status, await response.json());
  return response;
}

export const get = async (path, signal) => (await request(path, { signal })).json();

export async function send(method, path, body) {
  const response = await request(path, { method, body });
  return response.status === 204 ? null : response.json();
}

/**
 * Each file is its path and the File. XMLHttpRequest, since fetch tells nothing of an upload's
 * progress.
 */
export function upload(files, urgent, onprogress) {
  const body = new FormData();
  for (const [path, file] of files) body.append("files", file, path);
  return new Promise((resolve, reject) => {
    const call = Object.assign(new XMLHttpRequest(), { responseType: "json" });
    call.open("POST", `/jobs?urgent=${urgent}`);
    for (const header of Object.entries(OWN_PAGE)) call.setRequestHeader(...header);
    call.upload.onprogress = (event) => onprogress(event.loaded / event.total);
    call.onload = () =>
      call.status === 201 ? resolve(call.response) : reject(refusal(call.status, call.response));
    call.onerror = () =>
      reject(new Error("The upload was cut off, or is too large. Send it again."));
    call.send(body);
  });
}

/** Until `signal` ends. `open` is called at each connection, since ends may have been missed. */
export function listen(signal, { pending, ended, open, lost }) {
  const source = new EventSource("/events");
  source.addEventListener("pending", (event) => pending?.(JSON.parse(event.data)));
  source.addEventListener("ended", (event) => ended?.(JSON.parse(event.data)));
  source.onopen = open;
  source.onerror = () => {
    lost?.(UNREACHABLE);
    if (source.readyState === EventSource.CLOSED)
      setTimeout(() => signal.aborted || dispatchEvent(new Event("signedout")), RETRY_MS);
  };
  signal.addEventListener("abort", () => source.close());
}

function refusal(status, problem) {
  if (status === 401) dispatchEvent(new Event("signedout"));
  return new Error(problem?.detail ?? `The gateway answered ${status}.`);
}
