"""The jobs that a gateway is computing: which slabs wait, what to offer, and when to stop waiting for the fog.

It touches no disk, network or clock. After a restart it is rebuilt from the journal and the stored results.
"""

from collections import Counter
from dataclasses import InitVar, dataclass, field
from threading import Lock

from pandfog.fog.messages import MAX_OFFERED_JOBS, URGENT_HEAD_START_S, OfferedJob
from pandfog_edge.jobs.job import Job

PATIENCE = 20
"""While other jobs move, one that does not is left to the fog for this many times `stall_s`."""


@dataclass
class Progress:
    job: Job
    slabs: int
    slab_megapixels: float
    slab_bytes: int
    progress_at: float
    done: dict[int, str] = field(default_factory=dict)
    """Who made each verified result."""
    waited_s: InitVar[float] = 0
    """How long the job had waited at `progress_at`."""
    uploaded: set[int] = field(default_factory=set)
    failed_on: dict[str, str] = field(default_factory=dict)
    """The kind of error, by who met it."""
    taken_over: bool = False
    reason: str = ""

    def __post_init__(self, waited_s: float) -> None:
        self.waiting_since = self.progress_at - waited_s

    @property
    def waiting(self) -> list[int]:
        return [slab for slab in range(self.slabs) if slab not in self.done]

    @property
    def slabs_by(self) -> dict[str, int]:
        return dict(Counter(self.done.copy().values()))


class Board:
    def __init__(self) -> None:
        self._jobs: dict[str, Progress] = {}
        self._fog_progress_at = -float("inf")
        self._lock = Lock()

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
            return sorted(
                self._jobs.values(),
                key=lambda p: p.waiting_since - URGENT_HEAD_START_S * p.job.urgent,
            )

    def moved(self, progress: Progress, now: float) -> None:
        """The fog has done something for this job."""
        progress.progress_at = self._fog_progress_at = now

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
                waiting=waiting,
                uploaded=sorted(progress.uploaded.intersection(waiting)),
                failed_on=sorted(progress.failed_on)[:64],
            )
            for progress, waiting in self._unfinished()[:MAX_OFFERED_JOBS]
        )

    def stalled(self, now: float, stall_s: float) -> list[Progress]:
        """The jobs that the gateway should now do itself. One that has stalled stays so."""
        unfinished = [progress for progress, _ in self._unfinished()]
        for progress in unfinished:
            own_s, any_s = (
                now - progress.progress_at,
                now - max(progress.progress_at, self._fog_progress_at),
            )
            progress.taken_over |= any_s >= stall_s or own_s >= stall_s * (
                1 if progress.failed_on else PATIENCE
            )
        return [progress for progress in unfinished if progress.taken_over]

    def _unfinished(self) -> list[tuple[Progress, list[int]]]:
        return [(progress, waiting) for progress in self.jobs() if (waiting := progress.waiting)]
