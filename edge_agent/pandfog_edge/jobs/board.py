"""The jobs being computed: which slabs wait, what to offer, and when to stop waiting for the fog.

The board alone changes a job's progress, under its lock. Other threads get immutable snapshots. It
touches no disk, network or clock, and after a restart is rebuilt from the journal and the results.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from threading import RLock

from pandfog.fog.messages import MAX_OFFERED_JOBS, URGENT_HEAD_START_S, OfferedJob
from pandfog_edge.jobs.job import Job

PATIENCE = 20
"""While other jobs move, one that does not is left to the fog for this many times `stall_s`."""


@dataclass(frozen=True)
class Progress:
    """How far one job has got. Times are monotonic."""

    job: Job
    slabs: int
    slab_megapixels: float
    slab_bytes: int
    waiting_since: float
    progress_at: float
    done: Mapping[int, str] = field(default_factory=dict)
    """Who made each verified result."""
    uploaded: frozenset[int] = frozenset()
    failed_on: Mapping[str, str] = field(default_factory=dict)
    """The kind of error, by who met it."""
    taken_over: bool = False
    reason: str = ""

    @property
    def waiting(self) -> list[int]:
        return [slab for slab in range(self.slabs) if slab not in self.done]

    @property
    def slabs_by(self) -> dict[str, int]:
        return dict(Counter(self.done.values()))


class Board:
    """News of a job that is no longer on it is ignored."""

    def __init__(self) -> None:
        self._jobs: dict[str, Progress] = {}
        self._fog_progress_at = -float("inf")
        self._lock = RLock()

    def add(self, progress: Progress) -> None:
        with self._lock:
            self._jobs[progress.job.id] = progress

    def remove(self, job_id: str) -> None:
        with self._lock:
            self._jobs.pop(job_id, None)

    def get(self, job_id: str) -> Progress | None:
        return self._jobs.get(job_id)

    def jobs(self) -> list[Progress]:
        """In the order in which they should be done."""
        with self._lock:
            jobs = list(self._jobs.values())
        return sorted(jobs, key=lambda p: p.waiting_since - URGENT_HEAD_START_S * p.job.urgent)

    def set_job(self, job: Job) -> None:
        self._change(job.id, lambda p: replace(p, job=job))

    def set_reason(self, job_id: str, reason: str) -> None:
        self._change(job_id, lambda p: replace(p, reason=reason))

    def slab_done(self, job_id: str, slab: int, by: str, fog_at: float | None) -> None:
        """`fog_at` is the time, if the fog made the result and not the gateway itself."""
        self._change(job_id, lambda p: replace(p, done={**p.done, slab: by}), fog_at)

    def slab_uploaded(self, job_id: str, slab: int, now: float) -> None:
        self._change(job_id, lambda p: replace(p, uploaded=p.uploaded | {slab}), now)

    def slab_failed(self, job_id: str, by: str, kind: str, now: float) -> None:
        """The wait for a stall starts again, so that other workers get their turn."""
        self._change(
            job_id, lambda p: replace(p, failed_on={**p.failed_on, by: kind}, progress_at=now)
        )

    def offered(self, now: float) -> tuple[OfferedJob, ...]:
        return tuple(
            OfferedJob(
                job=progress.job.id,
                token=progress.job.token,
                model=progress.job.model,
                urgent=progress.job.urgent,
                waited_s=max(0, now - progress.waiting_since),
                slab_megapixels=progress.slab_megapixels,
                slab_bytes=progress.slab_bytes,
                waiting=progress.waiting,
                uploaded=sorted(progress.uploaded.intersection(progress.waiting)),
                failed_on=sorted(progress.failed_on)[:64],
            )
            for progress in self._unfinished()[:MAX_OFFERED_JOBS]
        )

    def stalled(self, now: float, stall_s: float) -> list[Progress]:
        """The jobs that the gateway should now do itself. One that has stalled stays so."""
        with self._lock:
            for progress in self._unfinished():
                own_s = now - progress.progress_at
                nothing_moves = min(own_s, now - self._fog_progress_at) >= stall_s
                if nothing_moves or own_s >= stall_s * (1 if progress.failed_on else PATIENCE):
                    self.add(replace(progress, taken_over=True))
            return [progress for progress in self._unfinished() if progress.taken_over]

    def _change(
        self, job_id: str, change: Callable[[Progress], Progress], fog_at: float | None = None
    ) -> None:
        with self._lock:
            if progress := self._jobs.get(job_id):
                if fog_at is not None:
                    progress, self._fog_progress_at = replace(progress, progress_at=fog_at), fog_at
                self._jobs[job_id] = change(progress)

    def _unfinished(self) -> list[Progress]:
        return [progress for progress in self.jobs() if progress.waiting]
