"""Progress and ends, as server-sent events and by long polling."""

from collections.abc import AsyncIterator
from typing import Annotated

import anyio
from anyio import to_thread
from fastapi import APIRouter, Header, Request
from fastapi.sse import EventSourceResponse, ServerSentEvent

from pandfog_edge.delivery.webhooks import Ended
from pandfog_edge.jobs.job import ENDED, UNFINISHED
from pandfog_edge.status import JobStatus
from pandfog_edge.web.auth.guard import Reader, TheJob, Visit
from pandfog_edge.web.context import Context, Here

POLL_S = 0.15
PENDING_SHOWN = 100

router = APIRouter(tags=["events"])


@router.get("/jobs/{job}/events", response_class=EventSourceResponse)
async def job_events(here: Here, visit: Reader, job: TheJob) -> AsyncIterator[JobStatus]:
    """The job's status, at each change, until it ends."""
    await to_thread.run_sync(visit.saw, "saw", job.id)
    last = None
    while await _still_allowed(here, visit) and (
        now := await to_thread.run_sync(here.journal.get, job.id)
    ):
        if (status := here.statuses([now])[0]) != last:
            yield (last := status)
        if now.state in ENDED:
            return
        await anyio.sleep(POLL_S)


@router.get("/events", response_class=EventSourceResponse)
async def events(
    here: Here, visit: Reader, last_event_id: Annotated[int | None, Header(ge=0)] = None
) -> AsyncIterator[ServerSentEvent]:
    """`pending` gives the unfinished jobs at each change. `ended` tells of each job's end."""
    await to_thread.run_sync(visit.saw, "listed")
    heard, last = (
        min(_latest(here), _latest(here) if last_event_id is None else last_event_id),
        None,
    )
    while await _still_allowed(here, visit):
        jobs = await to_thread.run_sync(
            lambda: here.journal.undelivered(*UNFINISHED, limit=PENDING_SHOWN)
        )
        if (pending := here.statuses(jobs)) != last:
            yield ServerSentEvent(event="pending", data=(last := pending))
        for number, ended in _after(here, heard):
            yield ServerSentEvent(event="ended", id=str(heard := number), data=ended)
        await anyio.sleep(POLL_S)


@router.head("/events/next", include_in_schema=False)
async def subscribe(here: Here, visit: Reader) -> None:
    """Web of Things clients begin with this."""
    here.heard.setdefault(visit.caller.name, _latest(here))


@router.get("/events/next")
async def next_end(request: Request, here: Here, visit: Reader) -> Ended | None:
    """Waits for a job to end. Ends between one account's calls are kept for it, unless the gateway restarts."""
    heard = here.heard.setdefault(visit.caller.name, _latest(here))
    while await _still_allowed(here, visit) and not await request.is_disconnected():
        for number, ended in _after(here, heard):
            here.heard[visit.caller.name] = number
            return ended
        await anyio.sleep(POLL_S)
    return None


def _latest(here: Context) -> int:
    return here.ends[-1][0] if here.ends else 0


def _after(here: Context, heard: int) -> list[tuple[int, Ended]]:
    return [end for end in here.ends.copy() if end[0] > heard] if _latest(here) > heard else []


async def _still_allowed(here: Context, visit: Visit) -> bool:
    """A stream ends with its token."""
    return bool(await to_thread.run_sync(here.accounts.caller, visit.token))
