// Eclipse node-wot, given a description's address, credentials and a scan. Prints what it learns.
const { readFileSync } = require("node:fs");
const { Servient } = require("@node-wot/core");
const { HttpsClientFactory } = require("@node-wot/binding-http");

setTimeout(() => process.exit(1), 60_000);
(async ([address, clientId, clientSecret, scan]) => {
  const servient = new Servient();
  servient.addClientFactory(new HttpsClientFactory());
  const wot = await servient.start();
  const description = await (await fetch(address)).json();
  servient.addCredentials({ [description.id]: { clientId, clientSecret } });
  const thing = await wot.consume(description);
  let heard;
  const ended = new Promise((resolve) => (heard = resolve));
  await thing.subscribeEvent("jobEnded", async (event) => heard(await event.value()));
  const { job } = await (await thing.invokeAction("submit", readFileSync(scan, "base64"))).value();
  const event = await ended;
  const report = await (await thing.readProperty("report", { uriVariables: { job } })).value();
  console.log(JSON.stringify({ job, event, report }));
  process.exit();
})(process.argv.slice(2));
