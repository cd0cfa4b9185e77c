"""Progress and ends, as server-sent events and by long polling."""

from collections.abc import AsyncIterator
from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Header, Request
from fastapi.sse import EventSourceResponse, ServerSentEvent

from pandfog_edge.delivery.webhooks import Ended
from pandfog_edge.jobs.job import ENDED, UNFINISHED
from pandfog_edge.status import JobStatus
from pandfog_edge.web.auth.guard import Reader, TheJob, Visit
from pandfog_edge.web.context import Context, Here

PENDING_SHOWN = 100

router = APIRouter(tags=["events"])


@router.get("/jobs/{job}/events", response_class=EventSourceResponse)
async def job_events(here: Here, visit: Reader, job: TheJob) -> AsyncIterator[JobStatus]:
    """The job's status, at each change, until it ends."""
    await to_thread.run_sync(visit.saw, "saw", job.id)
    last = None
    async for _ in _changes(here, visit):
        now = await to_thread.run_sync(here.journal.get, job.id)
        if not now:
            return
        status = here.statuses([now])[0]
        if status != last:
            yield status
        if now.state in ENDED:
            return
        last = status


@router.get("/events", response_class=EventSourceResponse)
async def events(
    here: Here, visit: Reader, last_event_id: Annotated[int | None, Header(ge=0)] = None
) -> AsyncIterator[ServerSentEvent]:
    """`pending` gives the unfinished jobs at each change. `ended` tells of each job's end."""
    await to_thread.run_sync(visit.saw, "listed")
    heard = _latest(here) if last_event_id is None else min(_latest(here), last_event_id)
    last = None
    async for _ in _changes(here, visit):
        jobs = await to_thread.run_sync(
            lambda: here.journal.undelivered(*UNFINISHED, limit=PENDING_SHOWN)
        )
        pending = here.statuses(jobs)
        if pending != last:
            yield ServerSentEvent(event="pending", data=pending)
        for number, ended in _after(here, heard):
            yield ServerSentEvent(event="ended", id=str(number), data=ended)
            heard = number
        last = pending


@router.head("/events/next", include_in_schema=False)
async def subscribe(here: Here, visit: Reader) -> None:
    """Web of Things clients begin with this."""
    here.heard.setdefault(visit.caller.name, _latest(here))


@router.get("/events/next")
async def next_end(request: Request, here: Here, visit: Reader) -> Ended | None:
    """Waits for a job to end. Ends between one account's calls are kept for it, unless the gateway restarts."""
    heard = here.heard.setdefault(visit.caller.name, _latest(here))
    async for _ in _changes(here, visit):
        if await request.is_disconnected():
            break
        for number, ended in _after(here, heard):
            here.heard[visit.caller.name] = number
            return ended
    return None


def _latest(here: Context) -> int:
    return here.ends[-1][0] if here.ends else 0


def _after(here: Context, heard: int) -> list[tuple[int, Ended]]:
    return [end for end in here.ends.copy() if end[0] > heard] if _latest(here) > heard else []


async def _changes(here: Context, visit: Visit) -> AsyncIterator[None]:
    """Yields whenever the jobs may have changed, until the caller's token ends."""
    async for _ in here.changes.watch():
        if not await to_thread.run_sync(here.accounts.caller, visit.token):
            return
        yield
