"""People sign in with a password, and carry their token in a cookie that scripts can't read."""

from collections.abc import Iterable
from secrets import token_urlsafe

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from pydantic import BaseModel, Field

from pandfog_edge.web.auth.guard import Anyone, address_of, cookie_name, require_own_page
from pandfog_edge.web.context import Context, Here

SESSION_S = 8 * 3600
SHORTEST_PASSWORD = 12

router = APIRouter(tags=["access"])


class Session(BaseModel):
    name: str | None = None
    scopes: tuple[str, ...] = ()
    """Empty until a one-time password is replaced."""
    openid: bool = False
    """Whether `/login/openid` leads to the hospital's provider."""


class Login(BaseModel):
    name: str = Field(max_length=64)
    password: str = Field(min_length=1, max_length=256)


class NewPassword(BaseModel):
    old: str = Field(min_length=1, max_length=256)
    new: str = Field(min_length=SHORTEST_PASSWORD, max_length=256)


@router.get("/login")
def session(request: Request, here: Here) -> Session:
    """Who is signed in, if anyone."""
    caller, openid = (
        here.accounts.caller(request.cookies.get(cookie_name(request), "")),
        bool(here.settings.openid),
    )
    return (
        Session(name=caller.name, scopes=caller.scopes, openid=openid)
        if caller
        else Session(openid=openid)
    )


@router.post("/login", dependencies=[Depends(require_own_page)])
def sign_in(login: Login, request: Request, response: Response, here: Here) -> Session:
    name = login.name.strip().lower()
    return begin_session(
        request, response, here, name, _verified(request, here, name, login.password)
    )


@router.post("/password")
def change_password(
    change: NewPassword, request: Request, response: Response, here: Here, visit: Anyone
) -> Session:
    """It ends the person's other sessions."""
    _verified(request, here, visit.caller.name, change.old)
    if change.new == change.old or not (account := here.accounts.get(visit.caller.name)):
        raise HTTPException(422, "The new password must differ from the old one.")
    here.accounts.set_password(account.name, change.new)
    visit.did("changed password")
    return begin_session(request, response, here, account.name, account.scopes)


@router.post("/logout", status_code=204)
def sign_out(request: Request, response: Response, here: Here, visit: Anyone) -> None:
    """It ends a program's token too."""
    here.accounts.withdraw(visit.token)
    response.delete_cookie(cookie_name(request))


def begin_session(
    request: Request, response: Response, here: Context, name: str, scopes: Iterable[str]
) -> Session:
    here.accounts.grant(token := token_urlsafe(), name, scopes := tuple(scopes), SESSION_S)
    here.audit.note(name, address_of(request), "signed in")
    response.set_cookie(
        cookie_name(request),
        token,
        httponly=True,
        samesite="strict",
        secure=request.url.scheme == "https",
    )
    return Session(name=name, scopes=scopes, openid=bool(here.settings.openid))


def _verified(request: Request, here: Context, name: str, password: str) -> tuple[str, ...]:
    if (scopes := here.verify(address_of(request), name, "person", password)) is None:
        raise HTTPException(403, "The name or the password is wrong.")
    return scopes
