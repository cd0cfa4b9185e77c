"""Sign-in through the hospital's OpenID Connect provider, using the code flow with PKCE."""

from html import escape
from secrets import token_urlsafe

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.starlette_client import OAuth
from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from joserfc.errors import JoseError
from starlette.concurrency import run_in_threadpool
from starlette.middleware.sessions import SessionMiddleware

from pandfog.errors import one_line
from pandfog.fog.settings import OpenId
from pandfog_edge.telemetry import log_error
from pandfog_edge.web.auth.guard import address_of
from pandfog_edge.web.context import ContextDep
from pandfog_edge.web.routes.login import begin_session

PATH = "/login/openid"
PENDING_S = 600
REFUSAL = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>PANDFOG</title><link rel="stylesheet" href="/page/style.css">
<main><div class="panel narrow"><h1>Not signed in</h1><p class="alarm">{}</p>
<a class="button" href="/">Try again</a></div></main></html>
"""


def _refusal(status: int, reason: str) -> Response:
    """Return a page, because it is a person's browser that arrives here."""
    return HTMLResponse(REFUSAL.format(escape(reason)), status)


def add_openid(app: FastAPI, settings: OpenId, *, https: bool) -> None:
    """Add the routes that redirect to the provider and handle its callback."""
    provider = OAuth().register(
        "hospital",
        client_id=settings.client_id,
        client_secret=settings.client_secret.get_secret_value(),
        server_metadata_url=f"{settings.issuer.rstrip('/')}/.well-known/openid-configuration",
        client_kwargs={
            "scope": " ".join(dict.fromkeys(("openid", "profile", "email", *settings.scopes))),
            "code_challenge_method": "S256",
            "timeout": 10,
        },
    )
    app.add_middleware(
        SessionMiddleware,
        secret_key=token_urlsafe(),
        session_cookie="pandfog-openid",
        max_age=PENDING_S,
        path=PATH,
        https_only=https,
    )

    @app.get(PATH, include_in_schema=False)
    async def leave(request: Request) -> Response:
        """Redirect the browser to the provider."""
        try:
            redirect: Response = await provider.authorize_redirect(
                request, request.url_for("arrive")
            )
        except (httpx2.HTTPError, ValueError) as error:
            log_error("provider unreachable", error)
            return _refusal(502, "The hospital's sign-in service does not answer. Use a password.")
        return redirect

    @app.get(f"{PATH}/callback", include_in_schema=False)
    async def arrive(request: Request, context: ContextDep) -> Response:
        """Handle the provider's callback, and start a session with the user's groups' scopes."""
        try:
            claims = (await provider.authorize_access_token(request))["userinfo"]
        except (AuthlibBaseError, JoseError, httpx2.HTTPError, KeyError, ValueError) as error:
            log_error("sign-in refused", error)
            return _refusal(403, "The hospital's sign-in did not succeed.")
        groups = claims.get(settings.groups_claim) or ()
        scopes: set[str] = set()
        for group in [groups] if isinstance(groups, str) else groups:
            scopes.update(settings.groups.get(str(group), ()))
        username = claims.get("preferred_username") or claims.get("email") or ""
        # The name contains a space, so it can't be the name of a local account.
        name = one_line(f"{username} (OpenID {claims['sub']})")
        if not scopes:
            await run_in_threadpool(
                context.audit.note, name, address_of(request), "failed to sign in"
            )
            return _refusal(
                403, "You are in no group that may use this gateway. Ask its administrator."
            )
        await run_in_threadpool(
            context.audit.note_grant, name, address_of(request), name, sorted(scopes)
        )
        home = RedirectResponse("/", 303)
        await run_in_threadpool(begin_session, request, home, context, name, tuple(sorted(scopes)))
        return home
