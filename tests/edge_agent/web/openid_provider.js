// A certified OpenID provider on loopback. Any password will do, and a person's group is their name.
// Like Okta, it gives the groups only to a client that asks for that scope.

import Provider from "oidc-provider";

const [port, callback] = process.argv.slice(2);
const provider = new Provider(`http://127.0.0.1:${port}`, {
  clients: [{ client_id: "pandfog", client_secret: "secret", redirect_uris: [callback] }],
  claims: { email: ["email"], groups: ["groups"] },
  conformIdTokenClaims: false,
  findAccount: (_, name) => ({
    accountId: name,
    claims: () => ({ sub: name, email: `${name}@example.org`, groups: [name] }),
  }),
});
// Its own sign-in form would fetch a font from the internet.
provider.use(async (context, next) => {
  await next();
  if (typeof context.body === "string")
    context.body = context.body.replace(/@import url\(.*?\);/, "");
});
provider.listen(+port, "127.0.0.1", () => console.log("listening"));
