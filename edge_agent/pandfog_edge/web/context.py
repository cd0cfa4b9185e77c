"""What the routes share."""

from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Annotated

from anyio import CapacityLimiter
from fastapi import Depends, Request

from pandfog_edge.delivery.webhooks import Ended
from pandfog_edge.ingest.studies import Studies
from pandfog_edge.jobs.gateway import Gateway
from pandfog_edge.jobs.job import Job
from pandfog_edge.status import JobStatus, LiveStatus, job_status
from pandfog_edge.web.auth.access_file import open_access
from pandfog_edge.web.auth.accounts import Accounts
from pandfog_edge.web.auth.attempts import Attempts
from pandfog_edge.web.auth.audit import Audit
from pandfog_edge.web.changes import Changes
from pandfog_edge.web.viewer import Viewer

REMEMBERED_ENDS = 1000


class Context:
    def __init__(
        self, gateway: Gateway, studies: Studies, live_status: Callable[[], LiveStatus]
    ) -> None:
        self.gateway, self.studies, self.live_status = gateway, studies, live_status
        self.data, self.journal, self.settings = (
            gateway.data,
            gateway.data.journal,
            gateway.data.settings.web,
        )
        database = open_access(self.data.root)
        self.accounts, self.audit, self._attempts = (
            Accounts(database, self.journal.clock),
            Audit(database),
            Attempts(),
        )
        self.viewer, self.uploads = Viewer(self.data), self.data.root / "uploads"
        self.reading, self.labelling = CapacityLimiter(1), CapacityLimiter(1)
        """Scans are opened one at a time, and so are single slices, so that memory does not grow with the uploads."""
        self.ends: deque[tuple[int, Ended]] = deque(maxlen=REMEMBERED_ENDS)
        self.heard: dict[str, int] = {}
        """The number of the last end that each long-polling account was given."""
        numbers = count(
            round(1000 * self.journal.clock())
        )  # so that they go on rising after a restart
        self.changes = Changes()
        gateway.on_progress.append(self.changes.announce)
        gateway.on_end.append(lambda job: self.ends.append((next(numbers), Ended.of(job))))

    def verify(self, address: str, name: str, kind: str, secret: str) -> tuple[str, ...] | None:
        """The scopes that a secret earns, or None; within the limit on tries, and with failures audited."""
        self._attempts.begin(address, name)
        if (scopes := self.accounts.verify(name, kind, secret)) is None:
            self._attempts.failed(address)
            # What was typed as a name may be a password, so only a real one is noted.
            self.audit.note(
                name if self.accounts.get(name) else "(unknown)", address, "failed to sign in"
            )
        else:
            self._attempts.succeeded(name)
        return scopes

    def statuses(self, jobs: list[Job]) -> list[JobStatus]:
        live_status = self.live_status()
        return [job_status(job, live_status) for job in jobs]


async def _context(request: Request) -> Context:
    context: Context = request.app.state.context
    return context


Here = Annotated[Context, Depends(_context)]
