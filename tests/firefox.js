// Drives the system's Firefox for firefox.py. Each line read is a method of the page with its
// arguments, and each line written is the answer.

import { createInterface } from "node:readline";
import puppeteer from "puppeteer-core";

// All but loopback goes to a closed port.
const extraPrefsFirefox = {
  "network.proxy.type": 1,
  "network.proxy.http": "127.0.0.1",
  "network.proxy.http_port": 1,
  "network.proxy.ssl": "127.0.0.1",
  "network.proxy.ssl_port": 1,
  "network.proxy.allow_bypass": false,
  "network.proxy.failover_direct": false,
  "network.trr.mode": 5,
};
const browser = await puppeteer.launch({
  browser: "firefox",
  executablePath: process.argv[2],
  defaultViewport: { width: 1440, height: 900 },
  extraPrefsFirefox,
});
const page = await browser.newPage();
for await (const line of createInterface({ input: process.stdin })) {
  const [path, ...values] = JSON.parse(line);
  const answer = await (path[1] ? page[path[0]] : page)[path.at(-1)](...values);
  console.log(JSON.stringify(path[0] === "evaluate" ? (answer ?? null) : null));
}
await browser.close();
