"""Accounts and the audit log, for administrators."""

import csv
import io
from collections.abc import Iterator
from typing import Annotated

from fastapi import APIRouter, HTTPException, Path, Query
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from pandfog.results.wording import as_cell
from pandfog_edge.web.auth.accounts import Account
from pandfog_edge.web.auth.audit import LAST, Entry, Filter
from pandfog_edge.web.auth.guard import Access, Administrator
from pandfog_edge.web.context import ContextDep

router = APIRouter(tags=["administration"])


class Csv(StreamingResponse):
    media_type = "text/csv"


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
    _record_issue(account, access)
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
    _record_issue(account, access)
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


class AuditPage(Filter, frozen=True):
    before: int = Field(LAST, ge=1, le=LAST, description="List the entries before this number")
    limit: int = Field(100, ge=1, le=1000)


@router.get("/audit")
def audit_log(
    context: ContextDep, _: Administrator, page: Annotated[AuditPage, Query()]
) -> list[Entry]:
    """List the audit log's entries, latest first."""
    return context.audit.entries(page, page.before, page.limit)


@router.get("/audit.csv", response_class=Csv)
def audit_export(
    context: ContextDep, access: Administrator, wanted: Annotated[Filter, Query()]
) -> Csv:
    """Export all the entries that match, latest first, as text that is safe in a spreadsheet."""
    access.record("exported the audit log")

    def parts() -> Iterator[str]:
        yield ",".join(Entry.model_fields) + "\r\n"
        before = LAST
        while entries := context.audit.entries(wanted, before, 1000):
            rows = ([as_cell(str(value)) for _, value in entry] for entry in entries)
            csv.writer(text := io.StringIO()).writerows(rows)
            yield text.getvalue()
            before = entries[-1].number

    return Csv(parts(), headers={"Content-Disposition": 'attachment; filename="audit.csv"'})


def _require_another(name: str, access: Access) -> None:
    """Raise a 409 error if the account is the caller's own."""
    if name.lower() == access.caller.name.lower():
        raise HTTPException(409, "That is your own account. Another administrator must change it.")


def _record_issue(account: Account, access: Access) -> None:
    access.audit.note_grant(access.caller.name, access.address, account.name, account.scopes)
    access.record("issued account", account.name)
