"""A job's way from a scan that was received to a result. The gateway owns it; the fog only lends a hand."""

import sqlite3
from collections.abc import Callable
from functools import partial
from threading import RLock
from time import monotonic, time

from pandfog.errors import BundleError, FogError, OutputError, ScanError, StoreError, UnreadableError
from pandfog.results.refusal import save_refusal
from pandfog.scans.dicom import study_of
from pandfog.slab import SLAB_SLICES
from pandfog.slab_store import SlabResult, label_slab
from pandfog_edge import telemetry
from pandfog_edge.board import Board, Progress
from pandfog_edge.data_folder import DataFolder
from pandfog_edge.job_files import JobFiles
from pandfog_edge.journal import Job, State
from pandfog_edge.loops import Loop
from pandfog_edge.models import Models
from pandfog_edge.studies import study_key
from pandfog_edge.telemetry import log, log_error

MAX_ATTEMPTS = 6
"""At storing one scan. It bounds repairs, and keeps a scan that kills the process from doing so for ever."""
PASSING = (OSError, OutputError, UnreadableError, sqlite3.OperationalError)
"""A full disk, say. The job stays as it is, and is tried again."""


class Gateway:
    def __init__(self, name: str, data: DataFolder) -> None:
        self.name, self.data = name, data
        self.board, self.models = Board(), Models(data.models)
        self.fog_reachable: Callable[[], bool] = lambda: False
        self.on_change: list[Callable[[], None]] = []
        """Called when there is news for the broker, the courier or the status file."""
        self._files: dict[str, JobFiles] = {}
        self._turn = RLock()
        self._finisher, self._own_worker = Loop(self.finish_next, 1.0), Loop(self.take_over, 0.25)
        self.loops = [Loop(self.store_next, 0.03), self._finisher, self._own_worker]
        for job in data.journal.undelivered("computing"):
            self._guarded(job, partial(self._begin, job))

    def store_next(self) -> bool:
        for job in self.data.journal.undelivered("received")[:1]:
            self._guarded(job, partial(self._store, job))
            return True
        return False

    def finish_next(self) -> bool:
        for progress in [progress for progress in self.board.jobs() if not progress.waiting][:1]:
            self._guarded(progress.job, partial(self._finish, progress))
            return True
        return False

    def take_over(self) -> bool:
        """The last resort: one slab of a stalled job, from the end, where the fog would come last."""
        settings = self.data.settings
        stall_s = settings.stall_s if self.fog_reachable() or not settings.last_resort else 0
        for progress in self.board.stalled(monotonic(), stall_s):
            if settings.last_resort or progress.failed_on:
                self._guarded(progress.job, partial(self._label, progress))
                return True
        return False

    def fetch(self, job_id: str, slab: int) -> tuple[bytes, bytes]:
        """A slab's metadata and chunk. Damage sends the job back to be stored again."""
        if (files := self._files.get(job_id)) is None:
            raise StoreError("The job is no longer being computed", "Drop it.")
        try:
            return files.store.slab_files(slab)
        except StoreError as error:
            self._repair(job_id, files, error)
            raise

    def accept(self, job_id: str, slab: int, content: bytes, *, from_fog: bool = True) -> None:
        """Take a slab's result, or the news that it failed. Raises `StoreError` for an unsound one."""
        progress, files = self.board.get(job_id), self._files.get(job_id)
        if not progress or not files or slab not in progress.waiting:
            return
        try:
            result = SlabResult.from_bytes(content)
            if result.error:
                self.note_failure(progress, result.by, result.error)
                return
            files.verify(result, slab)
        except StoreError:
            telemetry.REFUSED_RESULTS.inc()
            raise
        files.keep(slab, content)
        progress.done[slab] = result.by
        telemetry.SLABS.labels(result.by).inc()
        if from_fog:
            self.board.moved(progress, monotonic())
        if not progress.waiting:
            self._finisher.wake()

    def note_failure(self, progress: Progress, performer: str, kind: str) -> None:
        progress.failed_on[performer] = kind
        log("slab failed", job=progress.job.id, by=performer, error=kind)
        self._changed()

    def _store(self, job: Job) -> None:
        if job.attempts >= MAX_ATTEMPTS:
            raise FogError(f"Storing this scan went wrong {job.attempts} times", "Check the gateway's disk and memory.")
        bundle = self.models.get(job.model) if job.model else self.models.current
        journal = self.data.journal
        job = journal.update(job.id, attempts=job.attempts + 1, model=bundle.sha256)
        try:
            study_uid = JobFiles(self.data, job).write_store(bundle).identity.study_uid
        except PASSING:
            journal.update(job.id, attempts=job.attempts - 1)
            raise
        study = study_key(study_uid) if study_uid else None
        earlier = [other for other in journal.of_study(study) if other.received_at < job.received_at] if study else []
        supersedes = next((other.id for other in reversed(earlier) if other.series == job.series), None)
        self._begin(journal.update(job.id, state="computing", study=study, supersedes=supersedes))

    def _begin(self, job: Job) -> None:
        files = JobFiles(self.data, job)
        contents = files.store.contents
        slices, rows, columns = contents.grid.shape
        megapixels = min(slices, SLAB_SLICES) * rows * columns / 1e6
        progress = Progress(
            job, contents.grid.slabs, megapixels, contents.slab_bytes, monotonic(), files.verified_results()
        )
        with self._turn:
            self._files[job.id] = files
            self.board.add(progress)
        log("computing", job=job.id, slabs=contents.grid.slabs)
        self._changed()

    def _label(self, progress: Progress) -> None:
        job = progress.job
        if not self.data.settings.last_resort:
            causes = ", ".join(f"{kind} on {by}" for by, kind in progress.failed_on.items())
            raise FogError(f"A slab failed wherever it ran ({causes})", "See the logs there, then send the scan again.")
        for slab in progress.waiting[-1:]:
            progress.reason = "the fog made no progress" if self.fog_reachable() else "the gateway works alone"
            metadata, chunk = self._files[job.id].store.slab_files(slab)
            bundle = self.models.get(str(job.model))
            result, _ = label_slab(metadata, chunk, job.id, slab, bundle, by=self.name)
            self.accept(job.id, slab, result.to_bytes(), from_fog=False)

    def _finish(self, progress: Progress) -> None:
        self._files[progress.job.id].write_result(self.models.get(str(progress.job.model)))
        self._end(progress.job, "done")

    def _guarded(self, job: Job, step: Callable[[], None]) -> None:
        """Whatever goes wrong, the job is tried again, repaired or ended with its cause. It is never dropped."""
        files = self._files.get(job.id)
        try:
            step()
        except PASSING:
            raise
        except Exception as error:
            if isinstance(error, StoreError) or self._files.get(job.id) is not files:
                self._repair(job.id, files, error)
                return
            log_error("job not analysed", error, job=job.id)
            path = JobFiles(self.data, job).input
            known = isinstance(error, ScanError | FogError | BundleError)
            cause = str(error) if known else f"An internal error ({type(error).__name__}). Please report it."
            cause = cause.replace(str(path), job.name)
            save_refusal(self.data.result(job.id), cause, study_of(path))
            self._end(job, "refused" if isinstance(error, ScanError) else "failed", cause)

    def _repair(self, job_id: str, files: JobFiles | None, error: Exception) -> None:
        with self._turn:
            if self._files.get(job_id) is files:  # else another thread has ended or repaired the job meanwhile
                log_error("store damaged", error, job=job_id)
                self._set_aside(job_id, state="received")

    def _end(self, job: Job, state: State, error: str | None = None) -> None:
        progress = self.board.get(job.id)
        outcome = {"reason": progress.reason, "slabs_by": progress.slabs_by} if progress else {}
        self._set_aside(job.id, state=state, error=error, ended_at=time(), **outcome)
        telemetry.JOBS.labels(state).inc()
        telemetry.JOB_SECONDS.observe(time() - job.received_at)
        log(state, job=job.id, **outcome)

    def _set_aside(self, job_id: str, **changes: object) -> None:
        """The journal first: should that fail, the job is still on the board."""
        with self._turn:
            self.data.journal.update(job_id, **changes)
            self.board.remove(job_id)
            self._files.pop(job_id, None)
        self._changed()

    def _changed(self) -> None:
        for notify in (self._own_worker.wake, self._finisher.wake, *self.on_change):
            notify()
