"""The results and drafts that readers have open, and the steps that they take on them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from threading import RLock

from pandfog.errors import JobStateError
from pandfog.inference.runtime import release_networks
from pandfog.results.review import ReviewState
from pandfog_edge.jobs.drafts import Draft, DraftFile
from pandfog_edge.jobs.gateway import Gateway
from pandfog_edge.jobs.job import Job
from pandfog_edge.jobs.versions import ResultVersion

OPEN_VERSIONS, OPEN_DRAFTS = 4, 4


class ReadingRoom:
    """Takes one step at a time, which bounds memory and keeps two readers from crossing."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._data, self._lock = gateway, gateway.data, RLock()
        self._open = lru_cache(OPEN_VERSIONS)(self._load)
        self._drafts: dict[tuple[str, str], Draft] = {}

    def version(self, job: Job, number: int | None = None) -> ResultVersion:
        """Open one version of a job's result. The default is the current one."""
        return self._open(job.id, job.version if number is None else number)

    @contextmanager
    def draft(self, job_id: str, reader: str) -> Iterator[Draft]:
        """Yield a reader's draft, for this block alone. An empty one is of the current version."""
        with self._lock:
            job, path = self._data.journal.require_result(job_id), self._data.draft(job_id, reader)
            draft = self._drafts.pop((job_id, reader), None)
            if not (draft and draft.edits):
                stored = DraftFile.read(path) or DraftFile(version=job.version)
                draft = Draft(path, self.version(job, stored.version), stored.edits)
            self._drafts[job_id, reader] = draft
            if len(self._drafts) > OPEN_DRAFTS:
                del self._drafts[next(iter(self._drafts))]
            try:
                yield draft
            finally:
                self._note_drafts(job)

    def discard(self, job_id: str, reader: str) -> None:
        """Drop a reader's draft."""
        with self._lock:
            self._drafts.pop((job_id, reader), None)
            self._data.draft(job_id, reader).unlink(missing_ok=True)
            if job := self._data.journal.get(job_id):
                self._note_drafts(job)

    def rebase(self, job_id: str, reader: str) -> None:
        """Apply a reader's edits to the current version, in place of the one that they were for."""
        with self.draft(job_id, reader) as draft:
            current = self.version(self._data.journal.require_result(job_id))
            self._drafts[job_id, reader] = draft.moved_to(current)

    def save(self, draft: Draft, reader: str, state: ReviewState, comment: str) -> Job:
        """Make a new version from a draft, with a decision or none, and drop the draft."""
        if state == "unreviewed" and not draft.edits:
            raise JobStateError("There is no edit to save", "Make one, or approve the result.")
        # The job must not be deleted while files are written into its folder.
        with self._lock, self._data.versions_lock:
            release_networks()  # to make room for the unpacked masks
            job = draft.base.followed_by(draft.masks, reader, state, comment)
            self.discard(job.id, reader)
        self._gateway.notice_change()
        return job

    def forget(self) -> None:
        """Close everything, so that files can be deleted. Drafts stay on the disk."""
        with self._lock:
            self._drafts.clear()
            self._open.cache_clear()

    def _note_drafts(self, job: Job) -> None:
        """Tell the journal, so that a redo or a copy of the scan does not replace the job."""
        if (has_drafts := self._data.has_drafts(job.id)) != job.has_drafts:
            self._data.journal.note(job.id, has_drafts=has_drafts)

    def _load(self, job_id: str, number: int) -> ResultVersion:
        job = self._data.journal.require_result(job_id)
        release_networks()  # to make room for the viewer
        return ResultVersion(self._data, self._gateway.models, job, number)
