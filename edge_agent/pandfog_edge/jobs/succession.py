"""Which of a scan's jobs holds its live result. These are pure functions; the journal applies them.

In each, `related` are the other jobs of the same study or lineage, in order of arrival.
"""

from collections.abc import Iterator, Sequence

from pandfog_edge.jobs.job import ENDED, NO_RESULT, Job


def replaces(later: Job, earlier: Job) -> bool:
    """Whether a result of `later` would take the place of `earlier`.

    It does for a redo and for late images. It also does where one patient's series, or folder, is sent again, unless
    with fewer slices.
    """
    if later.number <= earlier.number or later.withdrawn:
        return False
    if later.lineage == earlier.lineage:
        return True
    if not (later.images and earlier.images and later.study and later.study == earlier.study):
        return False
    same_series = later.images.chosen_series == earlier.images.chosen_series
    same_folder = (later.name, later.series) == (earlier.name, earlier.series)
    return (
        (same_series or same_folder)
        and later.images.slices >= earlier.images.slices
        and not later.patient.conflicts_with(earlier.patient)
    )


def may_merge(job: Job, earlier: Job) -> bool:
    """Whether `earlier` can answer for `job`, should both have chosen the same images."""
    live = not (earlier.superseded_by or earlier.cancelled or earlier.state == "failed")
    return live and job.unattended and not job.cancelled and job.input == earlier.input


def predecessors(job: Job, related: Sequence[Job]) -> list[Job]:
    """Those whose place this job has taken, or will take with a result."""
    return [other for other in related if other.superseded_by == job.id or replaces(job, other)]


def after_reading(job: Job, related: Sequence[Job]) -> Iterator[Job]:
    """The jobs that change once this job's patient and images are known, itself included.

    The same series under another patient is a correction, and the images that came last are believed. The others'
    results are withdrawn at once, whatever becomes of this job.
    """
    standing = [other for other in related if not other.withdrawn and other.study == job.study]
    rivals = [other for other in standing if _contradicts(job, other)]
    if job.withdrawn:
        yield job
    elif not rivals:
        earlier = [
            other for other in standing if replaces(job, other) and other.state != "cancelled"
        ]
        largest = max(earlier, key=lambda other: (_slices(other), other.number), default=None)
        yield job.changed(supersedes=job.supersedes or (largest.id if largest else None))
    elif (latest := max(rivals, key=_recency)).arrival > job.arrival or _is_straggler(
        job, latest, related
    ):
        yield _withdrawn(job, latest)
    else:
        yield job.changed(supersedes=latest.id)
        for other in standing:
            like_a_rival = any(not other.patient.conflicts_with(rival.patient) for rival in rivals)
            if (
                other.arrival < job.arrival
                and other.patient.conflicts_with(job.patient)
                and like_a_rival
            ):
                yield _withdrawn(other, job)


def after_ending(job: Job, related: Sequence[Job]) -> Iterator[Job]:
    """The jobs that are superseded once this one has ended. It is among them if a later job was quicker."""
    for other in related:
        for later, earlier in ((job, other), (other, job)):
            if not earlier.superseded_by and replaces(later, earlier) and _hides(later, earlier):
                yield earlier.changed(superseded_by=later.id, delivered=False)


def replaced_by(job: Job, related: Sequence[Job]) -> list[Job]:
    """The job itself, those that it superseded, those that they superseded, and so on."""
    found = [job]
    for successor in found:
        found += [other for other in related if other.superseded_by == successor.id]
    return found


def _hides(later: Job, earlier: Job) -> bool:
    """A job with no result hides no result, and a cancelled one hides nothing."""
    if later.state not in ENDED or later.state == "cancelled":
        return False
    return later.state == "done" or earlier.state in NO_RESULT


def _contradicts(job: Job, other: Job) -> bool:
    if not (
        job.study and job.images and other.images and job.patient.conflicts_with(other.patient)
    ):
        return False
    return not set(job.images.series).isdisjoint(other.images.series)


def _is_straggler(job: Job, rival: Job, related: Sequence[Job]) -> bool:
    """A few images from before a correction, as from a sender's queue, do not undo it. The whole series does."""
    corrected_before = any(
        other.withdrawn and not other.patient.conflicts_with(job.patient) for other in related
    )
    return corrected_before and _slices(job) < _slices(rival)


def _withdrawn(job: Job, by: Job) -> Job:
    return job.changed(withdrawn=True, superseded_by=by.id, delivered=False)


def _recency(job: Job) -> tuple[int, int]:
    return job.arrival, job.number


def _slices(job: Job) -> int:
    return job.images.slices if job.images else 0
