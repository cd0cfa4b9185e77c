"""Which of a scan's jobs holds its live result.

These are pure functions, which the journal applies. In each, `related` are the other jobs of the
same study or lineage, in order of arrival.
"""

from collections.abc import Iterable, Iterator, Sequence

from pandfog.image.patient import Patient
from pandfog_edge.jobs.job import ENDED, NO_RESULT, Job


def replaces(later: Job, earlier: Job) -> bool:
    """Whether a result of `later` would take the place of `earlier`.

    It does for a redo and for late images. It also does where one patient's series or folder is
    sent again, unless it has fewer slices or has lost its patient id.
    """
    if later.withdrawn:
        return False
    if later.lineage == earlier.lineage:
        return later.number > earlier.number
    if not (later.images and earlier.images and later.study and later.study == earlier.study):
        return False
    if later.patient.conflicts_with(earlier.patient) or _gains_an_id(later, earlier):
        return False
    same_series = later.images.chosen_series == earlier.images.chosen_series
    same_folder = (later.name, later.series) == (earlier.name, earlier.series)
    sent_later = _recency(later) > _recency(earlier) and _slices(later) >= _slices(earlier)
    grew_later = later.number > earlier.number and _slices(later) > _slices(earlier)
    return (same_series or same_folder) and (sent_later or grew_later)


def may_merge(job: Job, earlier: Job) -> bool:
    """Whether `earlier` can answer for `job`, should both have chosen the same images."""
    live = not (earlier.superseded_by or earlier.cancelled or earlier.state == "failed")
    return live and job.unattended and not job.cancelled and job.input == earlier.input


def predecessors(job: Job, related: Sequence[Job]) -> list[Job]:
    """The jobs whose place this one has taken, or will take with a result."""
    return [other for other in related if other.superseded_by == job.id or replaces(job, other)]


def after_reading(job: Job, related: Sequence[Job]) -> Iterator[Job]:
    """The jobs that change once this job's patient and images are known, itself first.

    The same series under another patient is a correction. The results under the wrong patient are
    withdrawn at once, whatever becomes of this job.
    """
    if job.withdrawn:
        yield job
        return
    standing = [other for other in related if not other.withdrawn and other.study == job.study]
    rivals = [other for other in standing if _disputes(job, other)]
    if winners := [rival for rival in rivals if _prevails(rival, job, rivals)]:
        yield _withdrawn(job, by=max(winners, key=_recency))
        return
    earlier = [other for other in standing if replaces(job, other) and other.state != "cancelled"]
    wrong = [other for other in earlier if _gains_an_id(other, job)]
    for other in standing:  # one that is still unread is judged in its own turn
        if (
            other.images
            and other.patient.conflicts_with(job.patient)
            and _fits(other, (r.patient for r in rivals))
        ):
            wrong.append(other)
    alike = [other for other in standing if not other.patient.conflicts_with(job.patient)]
    former = {rival.patient for rival in rivals}
    former.update(*(other.former_patients for other in (*rivals, *alike)))
    if rivals:
        supersedes = max(rivals, key=_recency).id
    else:
        largest = max(earlier, key=lambda other: (_slices(other), other.number), default=None)
        supersedes = job.supersedes or (largest.id if largest else "")
    yield job.changed(
        supersedes=supersedes or None,
        former_patients=tuple(sorted(filter(job.patient.conflicts_with, former), key=repr)),
    )
    yield from (_withdrawn(other, by=job) for other in wrong)


def after_ending(job: Job, related: Sequence[Job]) -> Iterator[Job]:
    """The jobs that are superseded once this one has ended: itself, if a later job was quicker."""
    for other in related:
        for later, earlier in ((job, other), (other, job)):
            if not earlier.superseded_by and replaces(later, earlier) and _hides(later, earlier):
                yield earlier.changed(superseded_by=later.id, delivered=False)


def removed_with(job: Job, related: Sequence[Job]) -> list[Job]:
    """The job itself, all that it has replaced, and its redos that gave no result."""
    found = {job.id: job}
    if job.state == "done" and not job.superseded_by:
        found |= {o.id: o for o in related if o.lineage == job.lineage and o.state in NO_RESULT}
    while more := {o.id: o for o in related if o.superseded_by in found and o.id not in found}:
        found |= more
    return list(found.values())


def _hides(later: Job, earlier: Job) -> bool:
    """A job with no result hides no result, and a cancelled or superseded one hides nothing."""
    if later.state not in ENDED or later.state == "cancelled" or later.superseded_by:
        return False
    return later.state == "done" or earlier.state in NO_RESULT


def _disputes(job: Job, other: Job) -> bool:
    """Whether the two name different patients for the same images, or for a corrected study."""
    if not (job.study and job.patient.conflicts_with(other.patient)):
        return False
    return _share_a_series(job, other) or _fits(job, other.former_patients)


def _prevails(rival: Job, job: Job, rivals: Sequence[Job]) -> bool:
    """The images that came last are believed, unless they only echo the study's former patient."""
    if rival.arrival > job.arrival:
        former = [other.patient for other in rivals if other.arrival < job.arrival]
        return not _is_echo(rival, job, former)
    return _is_echo(job, rival, rival.former_patients)


def _is_echo(later: Job, correction: Job, former: Iterable[Patient]) -> bool:
    """Stray images from a sender's queue, or old files in the watched folder, undo no correction.

    Only the corrected series does, sent anew and whole.
    """
    whole = _share_a_series(later, correction) and _slices(later) >= _slices(correction)
    old_files = later.files_from is not None and later.files_from < correction.received_at
    return _fits(later, former) and (old_files or not whole)


def _fits(job: Job, patients: Iterable[Patient]) -> bool:
    return not all(map(job.patient.conflicts_with, patients))


def _gains_an_id(before: Job, after: Job) -> bool:
    return bool(after.patient.patient_id) and not before.patient.patient_id


def _share_a_series(first: Job, second: Job) -> bool:
    return bool(first.images and second.images and {*first.images.series} & {*second.images.series})


def _withdrawn(job: Job, *, by: Job) -> Job:
    return job.changed(withdrawn=True, superseded_by=by.id, delivered=False)


def _recency(job: Job) -> tuple[int, int]:
    return job.arrival, job.number


def _slices(job: Job) -> int:
    return job.images.slices if job.images else 0
