"""Accounts and the audit log, for administrators."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Path, Query
from pydantic import BaseModel

from pandfog_edge.web.auth.accounts import Account
from pandfog_edge.web.auth.audit import Entry
from pandfog_edge.web.auth.guard import Access, Administrator
from pandfog_edge.web.context import ContextDep

LAST = 2**62

router = APIRouter(tags=["administration"])


class Issued(BaseModel):
    """An account with its new secret."""

    account: Account
    secret: str
    """A person's one-time password, or a program's client secret. It is shown only once."""


@router.get("/accounts")
def list_accounts(context: ContextDep, _: Administrator) -> list[Account]:
    return context.accounts.all()


@router.post("/accounts", status_code=201)
def issue_account(account: Account, context: ContextDep, access: Administrator) -> Issued:
    """Create an account, or replace one and revoke its old secret and its tokens."""
    _require_another(account.name, access)
    secret = context.accounts.issue(account)
    access.record("issued account", account.name)
    return Issued(account=account, secret=secret)


@router.post("/accounts/{name}/secret")
def renew_secret(
    name: Annotated[str, Path(max_length=64)], context: ContextDep, access: Administrator
) -> Issued:
    """Give an existing account a new secret, and revoke its old secret and its tokens."""
    _require_another(name, access)
    account = context.accounts.get(name)
    secret = context.accounts.renew(account) if account else None
    if not account or not secret:
        raise HTTPException(404, "There is no such account. It may just have been removed.")
    access.record("issued account", account.name)
    return Issued(account=account, secret=secret)


@router.delete("/accounts/{name}", status_code=204)
def remove_account(
    name: Annotated[str, Path(max_length=300)], context: ContextDep, access: Administrator
) -> None:
    """Remove an account and revoke its tokens.

    For a person from the hospital's OpenID provider, give the name shown in the audit log. This
    ends their sessions.
    """
    _require_another(name, access)
    if not context.accounts.remove(name):
        raise HTTPException(404, "There is no such account.")
    access.record("removed account", name)


@router.get("/audit")
def audit_log(
    context: ContextDep,
    _: Administrator,
    before: Annotated[
        int, Query(ge=1, le=LAST, description="List the entries before this number")
    ] = LAST,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    subject: Annotated[
        str | None, Query(max_length=64, description="A job's id, or an account's name")
    ] = None,
) -> list[Entry]:
    """List the audit log's entries, latest first."""
    return context.audit.entries(before, limit, subject)


def _require_another(name: str, access: Access) -> None:
    """Raise a 409 error if the account is the caller's own."""
    if name.lower() == access.caller.name.lower():
        raise HTTPException(409, "That is your own account. Another administrator must change it.")
