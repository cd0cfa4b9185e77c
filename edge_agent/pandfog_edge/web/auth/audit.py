"""The audit log of who viewed, sent or deleted what.

Its subjects are job ids and account names, never patients.
"""

from datetime import UTC, datetime
from time import time

from limits import parse, storage, strategies
from pydantic import BaseModel

from pandfog_edge.clock import clock_setting
from pandfog_edge.database import Database

REPEAT_LIMIT = parse("1 per 10 minutes")


class Entry(BaseModel, frozen=True):
    """One entry of the audit log."""

    number: int
    at: datetime
    who: str
    address: str
    action: str
    subject: str


class Audit:
    """Writes and reads the audit log."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._limiter = strategies.FixedWindowRateLimiter(storage.MemoryStorage())

    def note(self, who: str, address: str, action: str, subject: str = "") -> None:
        """Record an action."""
        self._database.run(
            "INSERT INTO audit VALUES (NULL, ?, ?, ?, ?, ?)", time(), who, address, action, subject
        )

    def note_look(self, who: str, address: str, action: str, subject: str = "") -> None:
        """Record an action at most once per 10 minutes, so scrolling a scan makes one entry."""
        if self._limiter.hit(REPEAT_LIMIT, clock_setting(), who, address, action, subject):
            self.note(who, address, action, subject)

    def entries(self, before: int, limit: int, subject: str | None) -> list[Entry]:
        """Return the entries numbered below `before`, latest first, optionally for one subject."""
        rows = self._database.run(
            "SELECT * FROM audit WHERE number < ?1 AND (?2 IS NULL OR subject = ?2) "
            "ORDER BY number DESC LIMIT ?3",
            before,
            subject,
            limit,
        )
        return [
            Entry(
                number=n, at=datetime.fromtimestamp(at, UTC), who=w, address=ip, action=a, subject=s
            )
            for n, at, w, ip, a, s in rows
        ]
