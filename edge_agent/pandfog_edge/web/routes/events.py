"""Job progress and job ends, as server-sent events and by long polling."""

from collections.abc import AsyncIterator
from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Header, Request
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel

from pandfog_edge.delivery.webhooks import Ended
from pandfog_edge.jobs.job import ENDED, UNFINISHED
from pandfog_edge.status import JobStatus
from pandfog_edge.web.auth.guard import Access, JobDep, Reader
from pandfog_edge.web.context import Context, ContextDep

PENDING_SHOWN = 100

router = APIRouter(tags=["events"])


@router.get("/jobs/{job}/events", response_class=EventSourceResponse)
async def job_events(context: ContextDep, access: Reader, job: JobDep) -> AsyncIterator[JobStatus]:
    """Stream the job's status at each change, until the job ends."""
    await to_thread.run_sync(access.record_throttled, "saw", job.id)
    last = None
    async for _ in _changes(context, access):
        now = await to_thread.run_sync(context.journal.get, job.id)
        if not now:
            return
        status = context.statuses([now])[0]
        if status != last:
            yield status
        if now.state in ENDED:
            return
        last = status


@router.get("/events", response_class=EventSourceResponse)
async def events(
    context: ContextDep, access: Reader, last_event_id: Annotated[int | None, Header(ge=0)] = None
) -> AsyncIterator[ServerSentEvent]:
    """Stream the unfinished jobs at each change as `pending`, and each job's end as `ended`."""
    await to_thread.run_sync(access.record_throttled, "listed")
    last_seen = _latest(context) if last_event_id is None else min(_latest(context), last_event_id)
    last = None
    async for _ in _changes(context, access):
        jobs = await to_thread.run_sync(
            lambda: context.journal.undelivered(*UNFINISHED, limit=PENDING_SHOWN)
        )
        pending = context.statuses(jobs)
        if pending != last:
            yield ServerSentEvent(event="pending", data=pending)
        for number, ended in _after(context, last_seen):
            yield ServerSentEvent(event="ended", id=str(number), data=ended)
            last_seen = number
        last = pending


class Progress(BaseModel):
    """The jobs under way, and a revision that differs whenever any job has changed."""

    revision: str
    pending: list[JobStatus]


@router.get("/progress")
def progress(context: ContextDep, access: Reader) -> Progress:
    """Poll for changes. The page does, as a browser allows only six streams for all its tabs."""
    revision = context.changes.revision
    jobs = context.journal.undelivered(*UNFINISHED, limit=PENDING_SHOWN)
    if jobs:
        access.record_throttled("listed")
    return Progress(revision=revision, pending=context.statuses(jobs))


@router.head("/events/next", include_in_schema=False)
async def subscribe(context: ContextDep, access: Reader) -> None:
    """Start keeping events for the caller. Web of Things clients send this before they poll."""
    context.last_polled.setdefault(access.caller.name, _latest(context))


@router.get("/events/next")
async def next_end(request: Request, context: ContextDep, access: Reader) -> Ended | None:
    """Wait for a job to end.

    Jobs that end between one account's calls are kept for it, unless the gateway restarts.
    """
    last_seen = context.last_polled.setdefault(access.caller.name, _latest(context))
    async for _ in _changes(context, access):
        if await request.is_disconnected():
            break
        for number, ended in _after(context, last_seen):
            context.last_polled[access.caller.name] = number
            return ended
    return None


def _latest(context: Context) -> int:
    """Return the number of the latest `ended` event, or 0 if there is none."""
    return context.ends[-1][0] if context.ends else 0


def _after(context: Context, last_seen: int) -> list[tuple[int, Ended]]:
    """Return the remembered `ended` events that are numbered above `last_seen`."""
    return (
        [end for end in context.ends.copy() if end[0] > last_seen]
        if _latest(context) > last_seen
        else []
    )


async def _changes(context: Context, access: Access) -> AsyncIterator[None]:
    """Yield whenever the jobs may have changed, until the caller's token is no longer valid."""
    async for _ in context.changes.watch():
        if not await to_thread.run_sync(context.accounts.caller, access.token):
            return
        yield
