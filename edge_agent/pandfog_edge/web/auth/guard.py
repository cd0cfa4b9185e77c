"""Who is calling, and whether they may."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, HTTPException, Path, Request, Security
from fastapi.openapi.models import OAuthFlowClientCredentials, OAuthFlows
from fastapi.security import OAuth2, SecurityScopes

from pandfog_edge.jobs.job import Job
from pandfog_edge.web.auth.accounts import Caller
from pandfog_edge.web.auth.audit import Audit
from pandfog_edge.web.context import Here

TOKEN_PATH = "/oauth/token"
OWN_PAGE = "x-pandfog-page"
"""A header that the page sends. A browser lets no other origin add it, as the gateway allows none by CORS."""
MEANINGS = {
    "read": "List jobs, and see their images and results",
    "submit": "Send scans, and cancel or redo jobs",
    "admin": "Delete jobs, manage accounts and read the audit log",
}

_oauth = OAuth2(
    flows=OAuthFlows(
        clientCredentials=OAuthFlowClientCredentials(tokenUrl=TOKEN_PATH, scopes=MEANINGS)
    ),
    auto_error=False,
)


@dataclass(frozen=True)
class Visit:
    caller: Caller
    address: str
    token: str
    audit: Audit

    def did(self, action: str, subject: str = "") -> None:
        self.audit.note(self.caller.name, self.address, action, subject)

    def saw(self, action: str, subject: str = "") -> None:
        self.audit.note_look(self.caller.name, self.address, action, subject)


def address_of(request: Request) -> str:
    return request.client.host if request.client else ""


def cookie_name(request: Request) -> str:
    """Browsers share cookies between the ports of one host."""
    return f"pandfog-{request.url.port or ''}"


def require_own_page(request: Request) -> None:
    if (
        OWN_PAGE not in request.headers
        or request.headers.get("sec-fetch-site", "same-origin") != "same-origin"
    ):
        raise HTTPException(
            403,
            "Only the gateway's own page may do this with a person's login. Programs use a token.",
        )


def _visit(
    request: Request,
    here: Here,
    needed: SecurityScopes,
    header: Annotated[str | None, Depends(_oauth)],
) -> Visit:
    scheme, _, token = (header or "").partition(" ")
    if scheme.lower() != "bearer":
        token = request.cookies.get(cookie_name(request), "")
    if not (caller := here.accounts.caller(token.strip())):
        challenge = 'Bearer error="invalid_token"' if token else "Bearer"
        raise HTTPException(
            401, f"Sign in, or get a token from {TOKEN_PATH}.", {"WWW-Authenticate": challenge}
        )
    if scheme.lower() != "bearer" and request.method not in ("GET", "HEAD"):
        require_own_page(request)
    if not set(needed.scopes) <= set(caller.scopes):
        here.audit.note_look(caller.name, address_of(request), f"was refused {needed.scope_str}")
        challenge = f'Bearer error="insufficient_scope", scope="{needed.scope_str}"'
        raise HTTPException(
            403, f"This needs the scope '{needed.scope_str}'.", {"WWW-Authenticate": challenge}
        )
    return Visit(caller, address_of(request), token.strip(), here.audit)


Anyone = Annotated[Visit, Security(_visit)]
Reader = Annotated[Visit, Security(_visit, scopes=["read"])]
Submitter = Annotated[Visit, Security(_visit, scopes=["submit"])]
Administrator = Annotated[Visit, Security(_visit, scopes=["admin"])]


def _job(here: Here, _: Anyone, job: Annotated[str, Path(pattern="^[0-9a-f]{32}$")]) -> Job:
    if not (found := here.journal.get(job)):
        raise HTTPException(
            404, "There is no such job. It may have been deleted, or have passed gateway.keep_days."
        )
    return found


TheJob = Annotated[Job, Depends(_job)]
