"""The accounts of people and programs, and their tokens. Secrets and tokens are stored hashed."""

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
    """A person or a program that may use the gateway, with its scopes."""

    name: AccountName
    kind: Literal["person", "program"] = "person"
    scopes: tuple[Scope, ...] = Field(min_length=1, max_length=len(SCOPES))


@dataclass(frozen=True)
class Caller:
    """The holder of a valid token."""

    name: str
    scopes: tuple[str, ...]
    """Empty for a person who has not yet replaced a one-time password."""
    digest: str


class Accounts:
    """Stores accounts and tokens, and verifies secrets."""

    def __init__(self, database: Database, clock: Callable[[], float] = time) -> None:
        self._run, self._clock = database.run, clock
        # These are OWASP's parameters. Only one hash is computed at a time, so that a flood of
        # logins can't exhaust a Raspberry Pi.
        self._hasher = PasswordHasher(time_cost=2, memory_cost=19_456, parallelism=1)
        self._hashing = Lock()
        self._dummy_hash = self._hash(token_urlsafe())

    def all(self) -> list[Account]:
        rows = self._run("SELECT name, kind, scopes FROM accounts ORDER BY name")
        return [Account(name=name, kind=kind, scopes=scopes.split()) for name, kind, scopes in rows]

    def get(self, name: str) -> Account | None:
        return next((account for account in self.all() if account.name == name.lower()), None)

    def issue(self, account: Account) -> str:
        """Create or replace an account, revoke its tokens, and return its new secret.

        A person's secret is a one-time password, which must be replaced at its first use.
        """
        secret = _new_secret(account)
        values = (
            account.name,
            account.kind,
            " ".join(account.scopes),
            self._hash(secret),
            account.kind == "person",
        )
        self._run("INSERT OR REPLACE INTO accounts VALUES (?, ?, ?, ?, ?)", *values)
        self._sign_out(account.name)
        return secret

    def renew(self, account: Account) -> str | None:
        """Give an account a new secret, keeping its scopes. Return None if it no longer exists."""
        secret = _new_secret(account)
        renewed = self._run(
            "UPDATE accounts SET secret = ?, one_time = kind = 'person' "
            "WHERE name = ? AND kind = ? RETURNING name",
            self._hash(secret),
            account.name,
            account.kind,
        )
        self._sign_out(account.name)
        return secret if renewed else None

    def first_password(self, *, provider_has_admins: bool = False) -> str | None:
        """Return a new one-time password for `admin`, or None if a person can already administer.

        This is called at each start. An account named `admin` that is in use is left as it is.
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
        """Remove an account and its tokens, and return whether there was anything to remove.

        A person who signs in through the hospital's OpenID provider has only tokens.
        """
        signed_out = self._sign_out(name)
        return (
            bool(self._run("DELETE FROM accounts WHERE name = ? RETURNING name", name.lower()))
            or signed_out
        )

    def verify(self, name: str, kind: str, secret: str) -> tuple[str, ...] | None:
        """Return the scopes that this secret grants, or None if it is wrong.

        An unknown name takes as long to refuse as a wrong secret.
        """
        found = self._run(
            "SELECT secret, scopes, one_time FROM accounts WHERE name = ? AND kind = ?",
            name.lower(),
            kind,
        )
        hashed, scopes, one_time = found[0] if found else (self._dummy_hash, "", True)
        try:
            with self._hashing:
                self._hasher.verify(hashed, secret)
        except VerificationError:
            return None
        # The secret may have been replaced or removed while this call waited for the lock.
        if not self._run("SELECT 1 FROM accounts WHERE secret = ?", hashed):
            return None
        return () if one_time else tuple(scopes.split())

    def set_password(self, name: str, password: str) -> None:
        """Set a permanent password, and revoke the account's tokens."""
        self._run(
            "UPDATE accounts SET secret = ?, one_time = 0 WHERE name = ?",
            self._hash(password),
            name,
        )
        self._sign_out(name)

    def grant(self, token: str, name: str, scopes: Iterable[str], lifetime_s: float) -> None:
        """Store a new token, and delete any that have expired."""
        self._run("DELETE FROM tokens WHERE expires_at < ?", self._clock())
        self._run(
            "INSERT INTO tokens VALUES (?, ?, ?, ?)",
            _digest(token),
            name,
            " ".join(scopes),
            self._clock() + lifetime_s,
        )

    def caller(self, token: str) -> Caller | None:
        """Return the token's holder, or None if the token is unknown or has expired."""
        found = self._run(
            "SELECT name, scopes FROM tokens WHERE digest = ? AND expires_at > ?",
            _digest(token),
            self._clock(),
        )
        return Caller(found[0][0], tuple(found[0][1].split()), _digest(token)) if found else None

    def withdraw(self, token: str) -> None:
        """Revoke one token."""
        self._run("DELETE FROM tokens WHERE digest = ?", _digest(token))

    def _hash(self, secret: str) -> str:
        with self._hashing:
            return self._hasher.hash(secret)

    def _sign_out(self, name: str) -> bool:
        """Revoke all the tokens of an account, and return whether it had any."""
        return bool(
            self._run("DELETE FROM tokens WHERE name = ? COLLATE NOCASE RETURNING name", name)
        )


def _new_secret(account: Account) -> str:
    return token_urlsafe(12 if account.kind == "person" else 32)


def _digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
