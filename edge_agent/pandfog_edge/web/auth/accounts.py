"""People and programs, and their tokens. Secrets and tokens are stored only as hashes."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from secrets import token_urlsafe
from threading import Lock
from time import time
from typing import Annotated, Literal, get_args

from argon2 import PasswordHasher
from argon2.exceptions import VerificationError
from pydantic import BaseModel, Field, StringConstraints

from pandfog.fog.settings import Scope
from pandfog_edge.database import Database

SCOPES: tuple[Scope, ...] = get_args(Scope)
FIRST_ACCOUNT, FIRST_PASSWORD = "admin", "Sign in as admin with the one-time password"

AccountName = Annotated[
    str, StringConstraints(to_lower=True, pattern=r"^[A-Za-z0-9][A-Za-z0-9._@-]{0,63}$")
]


class Account(BaseModel, frozen=True, extra="forbid"):
    name: AccountName
    kind: Literal["person", "program"] = "person"
    scopes: tuple[Scope, ...] = Field(min_length=1, max_length=len(SCOPES))


@dataclass(frozen=True)
class Caller:
    name: str
    scopes: tuple[str, ...]
    """Empty for one who has yet to replace a one-time password."""
    digest: str


class Accounts:
    def __init__(self, database: Database, clock: Callable[[], float] = time) -> None:
        self._run, self._clock = database.run, clock
        # OWASP's setting, and one hash at a time, so that a flood of logins can't exhaust a Pi.
        self._hasher, self._hashing = (
            PasswordHasher(time_cost=2, memory_cost=19_456, parallelism=1),
            Lock(),
        )
        self._nobody = self._hasher.hash(token_urlsafe())

    def all(self) -> list[Account]:
        rows = self._run("SELECT name, kind, scopes FROM accounts ORDER BY name")
        return [Account(name=name, kind=kind, scopes=scopes.split()) for name, kind, scopes in rows]

    def get(self, name: str) -> Account | None:
        return next((account for account in self.all() if account.name == name.lower()), None)

    def issue(self, account: Account) -> str:
        """Make or replace an account, and return its secret. A person's must be replaced at its first use."""
        secret = _new_secret(account)
        values = (
            account.name,
            account.kind,
            " ".join(account.scopes),
            self._hasher.hash(secret),
            account.kind == "person",
        )
        self._run("INSERT OR REPLACE INTO accounts VALUES (?, ?, ?, ?, ?)", *values)
        self._sign_out(account.name)
        return secret

    def renew(self, account: Account) -> str | None:
        """A new secret for an account, whose scopes stay. None if there is no longer such an account."""
        secret = _new_secret(account)
        renewed = self._run(
            "UPDATE accounts SET secret = ?, one_time = kind = 'person' WHERE name = ? AND kind = ? RETURNING name",
            *(self._hasher.hash(secret), account.name, account.kind),
        )
        self._sign_out(account.name)
        return secret if renewed else None

    def first_password(self, *, provider_has_admins: bool = False) -> str | None:
        """A new one for `admin` at each start, until some person can administer the gateway.

        An account of that name that is in use is left as it is.
        """
        rows = self._run("SELECT name, kind, scopes, one_time FROM accounts")
        in_use = [
            (name, kind, scopes)
            for name, kind, scopes, one_time in rows
            if name != FIRST_ACCOUNT or not one_time
        ]
        for name, kind, scopes in in_use:
            if name == FIRST_ACCOUNT or (
                kind == "person" and (provider_has_admins or "admin" in scopes.split())
            ):
                return None
        return self.issue(Account(name=FIRST_ACCOUNT, scopes=SCOPES))

    def remove(self, name: str) -> bool:
        """Of someone from the hospital's provider there are only tokens to remove."""
        signed_out = self._sign_out(name)
        return (
            bool(self._run("DELETE FROM accounts WHERE name = ? RETURNING name", name.lower()))
            or signed_out
        )

    def verify(self, name: str, kind: str, secret: str) -> tuple[str, ...] | None:
        """The scopes that this secret earns, or None. An unknown name takes as long as a wrong secret."""
        found = self._run(
            "SELECT secret, scopes, one_time FROM accounts WHERE name = ? AND kind = ?",
            name.lower(),
            kind,
        )
        hashed, scopes, one_time = found[0] if found else (self._nobody, "", True)
        try:
            with self._hashing:
                self._hasher.verify(hashed, secret)
        except VerificationError:
            return None
        if not self._run(
            "SELECT 1 FROM accounts WHERE secret = ?", hashed
        ):  # it ended while its hash waited its turn
            return None
        return () if one_time else tuple(scopes.split())

    def set_password(self, name: str, password: str) -> None:
        self._run(
            "UPDATE accounts SET secret = ?, one_time = 0 WHERE name = ?",
            self._hasher.hash(password),
            name,
        )
        self._sign_out(name)

    def grant(self, token: str, name: str, scopes: Iterable[str], lifetime_s: float) -> None:
        self._run("DELETE FROM tokens WHERE expires_at < ?", self._clock())
        self._run(
            "INSERT INTO tokens VALUES (?, ?, ?, ?)",
            _digest(token),
            name,
            " ".join(scopes),
            self._clock() + lifetime_s,
        )

    def caller(self, token: str) -> Caller | None:
        found = self._run(
            "SELECT name, scopes FROM tokens WHERE digest = ? AND expires_at > ?",
            _digest(token),
            self._clock(),
        )
        return Caller(found[0][0], tuple(found[0][1].split()), _digest(token)) if found else None

    def withdraw(self, token: str) -> None:
        self._run("DELETE FROM tokens WHERE digest = ?", _digest(token))

    def _sign_out(self, name: str) -> bool:
        return bool(
            self._run("DELETE FROM tokens WHERE name = ? COLLATE NOCASE RETURNING name", name)
        )


def _new_secret(account: Account) -> str:
    return token_urlsafe(12 if account.kind == "person" else 32)


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
