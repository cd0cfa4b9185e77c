"""`/jobs`: sending scans, listing them, and acting on them."""

from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field

from pandfog.fog.messages import Member
from pandfog.pipeline import prepare
from pandfog.results import folder as files
from pandfog.scans import read_scan
from pandfog_edge.ingest import intake
from pandfog_edge.jobs.job import ENDED, Job
from pandfog_edge.status import JobStatus
from pandfog_edge.telemetry import log
from pandfog_edge.web.auth.guard import Administrator, Reader, Submitter, TheJob
from pandfog_edge.web.context import Context, Here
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
    Query(pattern=r"^[0-9.]{1,64}$", description="The DICOM series to use, by its number"),
]
Urgent = Annotated[bool, Query(description="Go ahead of other scans")]

router = APIRouter(tags=["jobs"])


class Search(BaseModel):
    text: str = Field(
        "", max_length=100, description="Part of a patient's name or id, or of a scan's name"
    )
    ended: bool = Field(False, description="Leave out the jobs under way")
    offset: int = Field(0, ge=0, le=10**9)
    limit: int = Field(50, ge=1, le=500)


class Worklist(BaseModel):
    total: int
    jobs: list[JobStatus]


class Fleet(BaseModel):
    gateway: str
    megapixels_per_s: float | None
    """The gateway's own speed, if it has labelled a slab itself."""
    model: str | None
    cloud_up: bool | None
    """None for a gateway that works alone."""
    cloud_policy: str | None
    workers: tuple[Member, ...]
    jobs: list[JobStatus]


@router.post(
    "/jobs",
    status_code=201,
    openapi_extra={"requestBody": {"required": True, "content": SCAN_BODY}},
)
async def submit(
    request: Request,
    response: Response,
    here: Here,
    visit: Submitter,
    urgent: Urgent = False,
    series: Series = None,
    base64: Base64 = False,
) -> JobStatus:
    """Send a zip, a DICOM or NIfTI file, or a folder's files as a form. `Content-Disposition` may name the scan.

    When this answers, the scan is on the gateway's disk and in its journal.
    """
    async with received(request, here, here.settings.max_upload_gb * 1e9, base64=base64) as upload:
        job = await to_thread.run_sync(_take_in, here, upload, urgent, series, limiter=here.reading)
    await to_thread.run_sync(visit.did, "sent", job.id)
    response.headers["Location"] = f"/jobs/{job.id}"
    return here.statuses([job])[0]


def _take_in(here: Context, upload: Upload, urgent: bool, series: str | None) -> Job:
    with upload.named_in_errors(path := upload.as_scan()):
        volume = read_scan(path, series=series)
        prepare(
            volume, here.gateway.models.current.manifest.preprocessing
        )  # which refuses what is not CT
    job = Job(
        name=upload.name,
        input=path.name,
        fingerprint=volume.source.fingerprint,
        urgent=urgent,
        series=series,
    )
    del volume  # Windows does not move an open file
    with here.data.adding(job) as folder:
        path.replace(folder / job.input)
    log("received", job=job.id)
    return job


@router.get("/jobs")
def worklist(
    here: Here,
    visit: Reader,
    offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
) -> Worklist:
    """Scans with no result, then those with no grade, then the most involved; unfinished and replaced ones last."""
    return search(Search(offset=offset, limit=limit), here, visit)


@router.post("/jobs/search")
def search(wanted: Search, here: Here, visit: Reader) -> Worklist:
    """The worklist, narrowed. It is a POST so that no name stands in a URL."""
    jobs, total = here.journal.worklist(
        wanted.text.strip().encode(errors="replace").decode(),
        wanted.offset,
        wanted.limit,
        ended=wanted.ended,
    )
    visit.saw("searched" if wanted.text else "listed")
    return Worklist(total=total, jobs=here.statuses(jobs))


@router.get("/jobs/{job}")
def status(here: Here, visit: Reader, job: TheJob) -> JobStatus:
    visit.saw("saw", job.id)
    return here.statuses([job])[0]


@router.get("/jobs/{job}/trend")
def trend(here: Here, visit: Reader, job: TheJob) -> list[JobStatus]:
    """The results of this job's patient, by study date, less those that were replaced."""
    jobs = here.journal.trend(job) if job.finding else []
    for other in jobs:
        visit.saw("saw", other.id)
    return here.statuses(
        sorted(
            jobs, key=lambda j: (j.finding.study_date, j.finding.study_time) if j.finding else ()
        )
    )


@router.get("/jobs/{job}/files/{name}", response_class=FileResponse)
def result_file(here: Here, visit: Reader, job: TheJob, name: str) -> FileResponse:
    """A file of the result folder."""
    folder = here.data.result(job.id)
    path = folder / name
    if job.state not in ENDED or name not in files.file_names(folder) or not path.exists():
        raise HTTPException(404, f"The job has no {name}{'' if job.state in ENDED else ' yet'}.")
    visit.saw(f"fetched {name}", job.id)
    return FileResponse(
        path,
        media_type=MEDIA_TYPES[path.suffix[1:]],
        filename=f"{job.id[:8]}-{name}",
        content_disposition_type="inline",
        headers={"Content-Security-Policy": REPORT_POLICY},
    )


@router.post("/jobs/{job}/cancel", status_code=202)
def cancel(here: Here, visit: Submitter, job: TheJob) -> None:
    """The job ends as `cancelled`, with a "Not analysed" picture for the PACS. Its scan is kept, for a redo."""
    here.gateway.cancel(job.id)
    visit.did("cancelled", job.id)


@router.post("/jobs/{job}/redo", status_code=201)
def redo(
    response: Response,
    here: Here,
    visit: Submitter,
    job: TheJob,
    urgent: Urgent = False,
    series: Series = None,
) -> JobStatus:
    """A new job for the same scan, with today's model. It supersedes this one."""
    again = intake.redo(here.data, job.id, urgent=urgent, series=series)
    visit.did("redid", job.id)
    visit.did("sent", again.id)
    response.headers["Location"] = f"/jobs/{again.id}"
    status = here.statuses([again])[0]
    return status if "read" in visit.caller.scopes else status.model_copy(update={"scan": ""})


@router.delete("/jobs/{job}", status_code=204)
def delete(here: Here, visit: Administrator, job: TheJob) -> None:
    """Removes the job and those that it replaced: their scans, their results and the copies in the results folder.

    What the PACS has taken stays there.
    """
    here.viewer.forget()
    removed = here.data.remove(
        job.id, lambda it: it.copied or it.withdrawn or bool(it.delivery_error), keep_copies=False
    )
    if not removed:
        raise HTTPException(409, "The job is still being delivered. Try again in a moment.")
    for other in removed:
        visit.did("deleted", other.id)


@router.get("/fleet", tags=["fleet"])
def fleet(here: Here, visit: Reader) -> Fleet:
    """The site's workers, and where the latest jobs ran and why."""
    live_status = here.live_status()
    visit.saw("listed")
    return Fleet(
        gateway=here.gateway.name,
        megapixels_per_s=here.gateway.megapixels_per_s,
        model=live_status.model,
        cloud_up=live_status.cloud_up,
        cloud_policy=live_status.fleet.cloud if live_status.fleet else None,
        workers=live_status.fleet.workers if live_status.fleet else (),
        jobs=here.statuses(here.journal.recent(RECENT_JOBS)[: -RECENT_JOBS - 1 : -1]),
    )
