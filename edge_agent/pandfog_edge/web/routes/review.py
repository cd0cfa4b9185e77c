"""The routes by which a reader corrects a result, and approves or rejects it."""

from typing import Annotated

from fastapi import APIRouter
from pydantic import AfterValidator, BaseModel, Field

from pandfog.analysis.measurements import Lobes, Lungs, part_figures
from pandfog.analysis.severity import grade_of, worse_percent
from pandfog.editing.edits import Edit
from pandfog.editing.relabelling import targets
from pandfog.errors import EditError, JobStateError, one_line
from pandfog.results.review import ReviewState
from pandfog_edge.jobs.drafts import Draft
from pandfog_edge.jobs.review_figures import ModelMonth, by_model_and_month
from pandfog_edge.status import JobStatus
from pandfog_edge.web.auth.guard import JobDep, Reader, Reviewer
from pandfog_edge.web.context import Context, ContextDep

ACTIONS = {"unreviewed": "corrected", "approved": "approved", "rejected": "rejected"}

router = APIRouter(tags=["review"])


class Seen(BaseModel, extra="forbid"):
    """What the caller is looking at. A step is refused if that is out of date."""

    version: int = Field(ge=0, description="The version of the result")
    digest: str = Field("", max_length=16, description="The `digest` of the caller's draft")


class NewEdit(Seen):
    shape: tuple[int, int, int] = Field(description="The `shape` of the job's view")
    edit: Edit


class Decision(Seen):
    state: ReviewState = Field(description="`unreviewed` saves the draft with no decision")
    comment: Annotated[str, Field(max_length=500), AfterValidator(one_line)] = ""


class DraftStatus(BaseModel):
    """A draft, with its volumes, involvement and grade. The rest follows when it is saved."""

    version: int
    edits: int
    digest: str
    targets: dict[str, str]
    """What an edit can turn voxels into."""
    lungs: Lungs | None
    """None where the header check withholds the result's figures."""
    lobes: Lobes | None
    ct_grade: int | None
    """None if the version that it starts from has no grade."""


@router.get("/jobs/{job}/draft")
def get_draft(context: ContextDep, access: Reviewer, job: JobDep) -> DraftStatus:
    """Get the caller's draft. One without edits is the current version."""
    with context.reading_room.draft(job.id, access.caller.name) as draft:
        return _status(draft)


@router.post("/jobs/{job}/draft/edits")
def add_edit(new: NewEdit, context: ContextDep, access: Reviewer, job: JobDep) -> DraftStatus:
    """Add an edit to the caller's draft. By the time of the response it is on the disk."""
    with context.reading_room.draft(job.id, access.caller.name) as draft:
        if new.shape != draft.base.volume.geometry.axial_shape:
            raise EditError("The edit is for a scan of another size", "Open the result again.")
        _require_current(context, draft, new)
        draft.add(new.edit)
        access.record_throttled("edited", job.id)
        return _status(draft)


@router.post("/jobs/{job}/draft/undo")
def undo_edit(seen: Seen, context: ContextDep, access: Reviewer, job: JobDep) -> DraftStatus:
    """Take back the last edit of the caller's draft."""
    with context.reading_room.draft(job.id, access.caller.name) as draft:
        _require_seen(draft, seen)
        draft.undo()
    return get_draft(context, access, job)


@router.post("/jobs/{job}/draft/rebase")
def rebase_draft(context: ContextDep, access: Reviewer, job: JobDep) -> DraftStatus:
    """Apply the caller's edits to the current version, after someone else has saved one."""
    context.reading_room.rebase(job.id, access.caller.name)
    return get_draft(context, access, job)


@router.delete("/jobs/{job}/draft", status_code=204)
def discard_draft(context: ContextDep, access: Reviewer, job: JobDep) -> None:
    """Drop the caller's draft."""
    context.reading_room.discard(job.id, access.caller.name)


@router.post("/jobs/{job}/versions", status_code=201)
def add_version(
    decision: Decision, context: ContextDep, access: Reviewer, job: JobDep
) -> JobStatus:
    """Save the caller's draft as a new version of the result, and approve or reject that."""
    reader = access.caller.name
    with context.reading_room.draft(job.id, reader) as draft:
        _require_current(context, draft, decision)
        context.reslicer.forget()  # to make room for the unpacked masks
        saved = context.reading_room.save(draft, reader, decision.state, decision.comment)
    access.record(f"{ACTIONS[decision.state]} version {saved.version}", job.id)
    return context.statuses([saved])[0]


@router.get("/reviews")
def review_figures(context: ContextDep, _: Reader) -> list[ModelMonth]:
    """Say how much readers change each model's results, month by month."""
    return by_model_and_month(context.journal.reviewed())


def _require_current(context: Context, draft: Draft, seen: Seen) -> None:
    context.journal.require_reviewable(draft.base.job.id, seen.version)
    _require_seen(draft, seen)


def _require_seen(draft: Draft, seen: Seen) -> None:
    """Refuse a step on a draft that is not the one that the caller has in front of them."""
    if (seen.version, seen.digest) != (draft.base.number, draft.digest):
        raise JobStateError(
            "Your draft has changed in another window, or is of an earlier version",
            "Look at it again.",
        )


def _status(draft: Draft) -> DraftStatus:
    masks, report = draft.masks, draft.base.report
    lungs, lobes = part_figures(masks.label_ml, masks.values, report.table())
    is_withheld = report.lungs.right.volume_ml is None
    return DraftStatus(
        version=draft.base.number,
        edits=len(draft.edits),
        digest=draft.digest,
        targets=targets(masks, report.table()),
        lungs=None if is_withheld else lungs,
        lobes=lobes if report.lobes else None,
        ct_grade=None if report.severity.withheld else grade_of(worse_percent(lungs)),
    )
