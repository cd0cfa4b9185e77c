"""The `/jobs` routes, which submit scans, list jobs and act on them."""

from datetime import datetime
from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi import Path as PathParameter
from fastapi.responses import FileResponse
from pydantic import BaseModel

from pandfog.fog.messages import Member
from pandfog.image.patient import Patient
from pandfog.pipeline import prepare
from pandfog.results import folder as files
from pandfog.scans import read_scan
from pandfog.scans.choice import SeriesOption
from pandfog.scans.dicom import list_series
from pandfog_edge.ingest import intake
from pandfog_edge.jobs.job import ENDED, Job
from pandfog_edge.jobs.job_files import JobFiles
from pandfog_edge.jobs.worklist import Search
from pandfog_edge.status import JobStatus
from pandfog_edge.telemetry import log
from pandfog_edge.web.auth.guard import Administrator, JobDep, Reader, Submitter, VersionDep
from pandfog_edge.web.context import Context, ContextDep
from pandfog_edge.web.uploads import BINARY, Base64, Upload, received

SCAN_BODY = {
    "application/octet-stream": {"schema": BINARY},
    "multipart/form-data": {
        "schema": {"type": "object", "properties": {"files": {"type": "array", "items": BINARY}}}
    },
}
MEDIA_TYPES = {
    "gz": "application/gzip",
    "zip": "application/zip",
    "dcm": "application/dicom",
    "json": "application/json",
    "html": "text/html",
}
REPORT_POLICY = "sandbox allow-modals; default-src 'none'; img-src data:; style-src 'unsafe-inline'"
RECENT_JOBS = 30

Series = Annotated[
    str | None,
    Query(
        pattern=r"^[0-9.]{1,64}(/(joined|[0-9]+)){0,2}$",
        description="The DICOM series to use, by its number",
    ),
]
Urgent = Annotated[bool, Query(description="Go ahead of other scans")]

router = APIRouter(tags=["jobs"])


class Worklist(BaseModel):
    """One page of jobs, and the total number of jobs that match."""

    total: int
    jobs: list[JobStatus]


class SeriesSent(SeriesOption, frozen=True):
    """One of the CT series that came with a job."""

    measured: bool


class Fleet(BaseModel):
    """The gateway, the site's workers and the latest jobs."""

    gateway: str
    megapixels_per_s: float | None
    """The gateway's own speed, if it has labelled a slab itself."""
    model: str | None
    cloud_up: bool | None
    """None for a gateway that works alone."""
    cloud_policy: str | None
    workers: tuple[Member, ...]
    lost_workers: dict[str, datetime]
    """The workers that have fallen silent or left since the gateway started, and since when."""
    jobs: list[JobStatus]


@router.post(
    "/jobs",
    status_code=201,
    openapi_extra={"requestBody": {"required": True, "content": SCAN_BODY}},
)
async def submit(
    request: Request,
    response: Response,
    context: ContextDep,
    access: Submitter,
    urgent: Urgent = False,
    series: Series = None,
    base64: Base64 = False,
) -> JobStatus:
    """Submit a zip, a DICOM or NIfTI file, or a folder's files as a form.

    `Content-Disposition` may name the scan. By the time of the response, the scan is on the
    gateway's disk and in its journal.
    """
    async with received(
        request, context, context.settings.max_upload_gb * 1e9, base64=base64
    ) as upload:
        job = await to_thread.run_sync(
            _take_in, context, upload, urgent, series, limiter=context.reading
        )
    await to_thread.run_sync(access.record, "sent", job.id)
    response.headers["Location"] = f"/jobs/{job.id}"
    return context.statuses([job])[0]


def _take_in(context: Context, upload: Upload, urgent: bool, series: str | None) -> Job:
    """Check that the upload is a usable CT scan, and move it into a new job."""
    path = upload.as_scan()
    with upload.named_in_errors(path):
        volume = read_scan(path, series=series)
        # This is called only for its checks, which refuse a scan that is not CT.
        prepare(volume, context.gateway.models.current)
    job = Job(
        name=upload.name,
        input=path.name,
        fingerprint=volume.source.fingerprint,
        urgent=urgent,
        series=series,
    )
    del volume  # Windows does not move an open file
    with context.data.adding(job) as folder:
        path.replace(folder / job.input)
    log("received", job=job.id)
    return job


@router.get("/jobs")
def worklist(
    context: ContextDep,
    access: Reader,
    offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
) -> Worklist:
    """List the jobs in worklist order.

    Scans with no result come first, then those with no grade, then the rest from the most involved
    down. Approved, unfinished and replaced jobs come last.
    """
    return search(Search(offset=offset, limit=limit), context, access)


@router.post("/jobs/search")
def search(wanted: Search, context: ContextDep, access: Reader) -> Worklist:
    """Search the worklist. This is a POST so that no patient's name appears in a URL."""
    jobs, total = context.journal.worklist(wanted)
    access.record_throttled("searched" if wanted.text else "listed")
    return Worklist(total=total, jobs=context.statuses(jobs))


@router.get("/jobs/{job}")
def status(context: ContextDep, access: Reader, job: JobDep) -> JobStatus:
    """Get the job's status."""
    access.record_throttled("saw", job.id)
    return context.statuses([job])[0]


@router.get("/jobs/{job}/trend")
def trend(context: ContextDep, access: Reader, job: JobDep) -> list[JobStatus]:
    """List the results of this job's patient by study date, except those that were replaced."""
    jobs = context.journal.trend(job) if job.finding else []
    for other in jobs:
        access.record_throttled("saw", other.id)
    return context.statuses(
        sorted(
            jobs, key=lambda j: (j.finding.study_date, j.finding.study_time) if j.finding else ()
        )
    )


FileName = Annotated[
    str, PathParameter(pattern=r"^[a-z0-9_]{1,32}\.[a-z.]{3,6}$", examples=list(files.FILES))
]


@router.get("/jobs/{job}/files/{name}", response_class=FileResponse)
def result_file(
    context: ContextDep,
    access: Reader,
    job: JobDep,
    name: FileName,
    version: VersionDep,
    named: Annotated[
        bool, Query(description="Suggest a file name, which a browser prefers to the page's")
    ] = True,
) -> FileResponse:
    """Download a file of the job's result."""
    folder = context.data.version(job.id, version)
    path = folder / name
    if job.state not in ENDED or name not in files.file_names(folder) or not path.exists():
        raise HTTPException(404, f"The job has no {name}{'' if job.state in ENDED else ' yet'}.")
    access.record_throttled(f"fetched {name}", job.id)
    return FileResponse(
        path,
        media_type=MEDIA_TYPES[path.suffix[1:]],
        filename=f"{job.id[:8]}-{name}" if named else None,
        content_disposition_type="inline",
        headers={"Content-Security-Policy": REPORT_POLICY},
    )


@router.get("/jobs/{job}/series")
def series_sent(context: ContextDep, access: Reader, job: JobDep) -> list[SeriesSent]:
    """List the CT series that came with the job. Redo it with one's `name` to measure that one."""
    if job.state not in ENDED:
        raise HTTPException(409, "The job is still under way.")
    job_files = JobFiles(context.data, context.gateway.models, job)
    used = [r.sop_instance_uid for r in job_files.source().references] if job.finding else []
    return [
        SeriesSent(
            **dict(option), measured=option.slices == len(used) and option.first_image in used
        )
        for option in list_series(job_files.input)
    ]


@router.post("/jobs/{job}/dismiss", status_code=204)
def dismiss(context: ContextDep, access: Submitter, job: JobDep) -> None:
    """Clear a job without a result from the top of the worklist. Its scan is kept as before."""
    context.journal.dismiss(job.id)
    access.record("cleared", job.id)
    context.gateway.notice_change()


@router.post("/jobs/{job}/cancel", status_code=202)
def cancel(context: ContextDep, access: Submitter, job: JobDep) -> None:
    """Cancel the job. Its scan is kept, so that it can be redone.

    The job ends as `cancelled`, with a "Not analysed" picture for the PACS.
    """
    context.gateway.cancel(job.id)
    access.record("cancelled", job.id)


@router.post("/jobs/{job}/redo", status_code=201)
def redo(
    response: Response,
    context: ContextDep,
    access: Submitter,
    job: JobDep,
    urgent: Urgent = False,
    series: Series = None,
) -> JobStatus:
    """Create a job that measures the same scan with the current model and supersedes this one."""
    if series and job.holds_work and "review" not in access.caller.scopes:
        raise HTTPException(403, "Replacing a reader's work needs the scope 'review'.")
    again = intake.redo(context.data, job.id, urgent=urgent, series=series)
    access.record("redid", job.id)
    access.record("sent", again.id)
    response.headers["Location"] = f"/jobs/{again.id}"
    status = context.statuses([again])[0]
    unnamed = status.model_copy(update={"scan": "", "patient": Patient()})
    return status if "read" in access.caller.scopes else unnamed


@router.delete("/jobs/{job}", status_code=204)
def delete(context: ContextDep, access: Administrator, job: JobDep) -> None:
    """Delete the job and the jobs that it replaced.

    This removes their scans, their results and the copies in the results folder. Objects that the
    PACS has accepted stay there.
    """
    context.reading_room.forget()
    context.reslicer.forget()
    removed = context.data.remove(
        job.id,
        lambda it: (
            any((it.delivered, it.copied, it.withdrawn, it.delivery_error))
            or context.data.is_held_back(it)
        ),
        keep_copies=False,
    )
    if not removed:
        raise HTTPException(409, "The job is still being delivered. Try again in a moment.")
    for other in removed:
        access.record("deleted", other.id)
    context.gateway.notice_change()


@router.get("/fleet", tags=["fleet"])
def fleet(context: ContextDep, access: Reader) -> Fleet:
    """List the site's workers, and where the latest jobs ran and why."""
    live_status = context.live_status()
    access.record_throttled("listed")
    return Fleet(
        gateway=context.gateway.name,
        megapixels_per_s=context.gateway.megapixels_per_s,
        model=live_status.model,
        cloud_up=live_status.cloud_up,
        cloud_policy=live_status.fleet.cloud if live_status.fleet else None,
        workers=live_status.fleet.workers if live_status.fleet else (),
        lost_workers=live_status.lost_workers,
        jobs=context.statuses(context.journal.recent(RECENT_JOBS)[: -RECENT_JOBS - 1 : -1]),
    )
