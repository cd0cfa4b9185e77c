"""Accounts and the audit log, for administrators."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Path, Query
from pydantic import BaseModel

from pandfog_edge.web.auth.accounts import Account
from pandfog_edge.web.auth.audit import Entry
from pandfog_edge.web.auth.guard import Administrator, Visit
from pandfog_edge.web.context import Here

LAST = 2**62

router = APIRouter(tags=["administration"])


class Issued(BaseModel):
    account: Account
    secret: str
    """A person's one-time password, or a program's client secret. It is shown this once."""


@router.get("/accounts")
def list_accounts(here: Here, _: Administrator) -> list[Account]:
    return here.accounts.all()


@router.post("/accounts", status_code=201)
def issue_account(account: Account, here: Here, visit: Administrator) -> Issued:
    """Make an account, or replace one: its old secret and its tokens end."""
    _require_another(account.name, visit)
    secret = here.accounts.issue(account)
    visit.did("issued account", account.name)
    return Issued(account=account, secret=secret)


@router.post("/accounts/{name}/secret")
def renew_secret(
    name: Annotated[str, Path(max_length=64)], here: Here, visit: Administrator
) -> Issued:
    """Give an account a new secret: its old one and its tokens end. This never makes an account."""
    _require_another(name, visit)
    account = here.accounts.get(name)
    if not account or not (secret := here.accounts.renew(account)):
        raise HTTPException(404, "There is no such account. It may just have been removed.")
    visit.did("issued account", account.name)
    return Issued(account=account, secret=secret)


@router.delete("/accounts/{name}", status_code=204)
def remove_account(
    name: Annotated[str, Path(max_length=300)], here: Here, visit: Administrator
) -> None:
    """Given the audit log's name for someone from the hospital's provider, it ends their sessions."""
    _require_another(name, visit)
    if not here.accounts.remove(name):
        raise HTTPException(404, "There is no such account.")
    visit.did("removed account", name)


@router.get("/audit")
def audit_log(
    here: Here,
    _: Administrator,
    before: Annotated[
        int, Query(ge=1, le=LAST, description="An entry's number, to go on from")
    ] = LAST,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    subject: Annotated[
        str | None, Query(max_length=64, description="A job's id, or an account's name")
    ] = None,
) -> list[Entry]:
    """The latest first."""
    return here.audit.entries(before, limit, subject)


def _require_another(name: str, visit: Visit) -> None:
    if name.lower() == visit.caller.name.lower():
        raise HTTPException(409, "That is your own account. Another administrator must change it.")
