"""What the routes share."""

from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Annotated

from anyio import CapacityLimiter
from fastapi import Depends, Request

from pandfog_edge.gateway import Gateway
from pandfog_edge.job import Job
from pandfog_edge.status import JobStatus, Pulse, job_status
from pandfog_edge.studies import Studies
from pandfog_edge.web.access_file import open_access
from pandfog_edge.web.accounts import Accounts
from pandfog_edge.web.attempts import Attempts
from pandfog_edge.web.audit import Audit
from pandfog_edge.web.planes import Viewer
from pandfog_edge.webhooks import Ended

REMEMBERED_ENDS = 1000


class Context:
    def __init__(self, gateway: Gateway, studies: Studies, pulse: Callable[[], Pulse]) -> None:
        self.gateway, self.studies, self.pulse = gateway, studies, pulse
        self.data, self.journal, self.settings = gateway.data, gateway.data.journal, gateway.data.settings.web
        database = open_access(self.data.root)
        self.accounts, self.audit, self._attempts = Accounts(database, self.journal.clock), Audit(database), Attempts()
        self.viewer, self.uploads = Viewer(self.data), self.data.root / "uploads"
        self.reading, self.labelling = CapacityLimiter(1), CapacityLimiter(1)
        """Scans are opened one at a time, and so are single slices, so that memory does not grow with the uploads."""
        self.ends: deque[tuple[int, Ended]] = deque(maxlen=REMEMBERED_ENDS)
        self.heard: dict[str, int] = {}
        """The number of the last end that each long-polling account was given."""
        numbers = count(round(1000 * self.journal.clock()))  # so that they go on rising after a restart
        gateway.on_end.append(lambda job: self.ends.append((next(numbers), Ended.of(job))))

    def verify(self, address: str, name: str, kind: str, secret: str) -> tuple[str, ...] | None:
        """The scopes that a secret earns, or None; within the limit on tries, and with failures audited."""
        self._attempts.begin(address, name)
        if (scopes := self.accounts.verify(name, kind, secret)) is None:
            self._attempts.failed(address)
            # What was typed as a name may be a password, so only a real one is noted.
            self.audit.note(name if self.accounts.get(name) else "(unknown)", address, "failed to sign in")
        else:
            self._attempts.succeeded(name)
        return scopes

    def statuses(self, jobs: list[Job]) -> list[JobStatus]:
        pulse = self.pulse()
        return [job_status(job, pulse) for job in jobs]


async def _context(request: Request) -> Context:
    context: Context = request.app.state.context
    return context


Here = Annotated[Context, Depends(_context)]
