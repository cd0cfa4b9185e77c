"""A job's way from a scan that was received to a result. The gateway owns it; the fog only lends a hand."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from threading import RLock
from time import monotonic
from typing import Unpack

from pandfog.errors import (
    CancelledError,
    FogError,
    JobStateError,
    OutputError,
    ScanError,
    StoreError,
    UnreadableError,
    explained,
)
from pandfog.image.source import Identity
from pandfog.inference.slab import SLAB_SLICES
from pandfog.results.refusal import save_refusal
from pandfog.scans.dicom import study_of
from pandfog.storage.slab_store import SlabResult, label_slab
from pandfog_edge import telemetry
from pandfog_edge.jobs.board import Board, Progress
from pandfog_edge.jobs.data_folder import DataFolder
from pandfog_edge.jobs.finding import Finding
from pandfog_edge.jobs.job import ENDED, Job, State
from pandfog_edge.jobs.job_files import JobFiles
from pandfog_edge.jobs.journal import Outcome
from pandfog_edge.jobs.models import Models
from pandfog_edge.jobs.succession import may_merge
from pandfog_edge.loops import Loop, Retries
from pandfog_edge.telemetry import log, log_error

CANCELLED = CancelledError(
    "The job was cancelled", "Redo it, or send the scan again, to have it measured."
)
MAX_ATTEMPTS = 10
"""At storing and finishing one scan, repairs included."""
LONGEST_PAUSE_S = 30.0
PASSING = (OSError, OutputError, UnreadableError, sqlite3.OperationalError)
"""A full disk, say. The job stays as it is, and is tried again."""


class Gateway:
    def __init__(self, name: str, data: DataFolder) -> None:
        self.name, self.data = name, data
        self.board, self.models = Board(), Models(data.models)
        self.fog_reachable: Callable[[], bool] = lambda: False
        self.on_change: list[Callable[[], None]] = []
        """Called when there is news for the broker or the courier."""
        self.on_progress: list[Callable[[], None]] = []
        """Called then too, and after each slab."""
        self.on_end: list[Callable[[Job], None]] = []
        self.megapixels_per_s: float | None = None
        """Of the last slab that it labelled itself."""
        self._files: dict[str, JobFiles] = {}
        self._turn = RLock()
        """Held while a job goes on or off the board, together with its files and its state."""
        # Each is woken when there is work. The pauses are for retries and for noticing a stall.
        self._storer, self._finisher = Loop(self.store_next, 1.0), Loop(self.finish_next, 1.0)
        self._own_worker = Loop(self.take_over, 0.25)
        self.loops = [self._storer, self._finisher, self._own_worker]
        self._retries = Retries(LONGEST_PAUSE_S)
        self._resume()

    def notice_new_jobs(self) -> None:
        """The journal has a new job, or one whose last image has come."""
        self._storer.wake()
        self._progressed()

    def store_next(self) -> bool:
        self._resume()
        for job in self.data.journal.undelivered("received"):
            if self._retries.is_due(job.id):
                self._guarded(job, None, partial(self._store, job))
                return True
        return False

    def finish_next(self) -> bool:
        return self._step_first(
            lambda: [p for p in self.board.jobs() if not p.waiting or p.job.cancelled], self._finish
        )

    def take_over(self) -> bool:
        """The last resort: one slab of a stalled job, from the end, where the fog would come last."""
        stall_s, now = self.data.settings.stall_s, monotonic()
        if self.data.settings.last_resort:
            stalled = partial(self.board.stalled, now, stall_s if self.fog_reachable() else 0)
            return self._step_first(stalled, self._label)

        def hopeless() -> list[Progress]:
            failed = (p for p in self.board.jobs() if p.failed_on and p.waiting)
            return [progress for progress in failed if now - progress.progress_at > stall_s]

        return self._step_first(hopeless, _give_up)

    def cancel(self, job_id: str) -> None:
        """The loop that has the job ends it at its next step, as "Not analysed".

        Raises `JobStateError` if it has ended already.
        """
        with self._turn:
            self.board.set_job(self.data.journal.cancel(job_id))
        self._changed()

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
                self.note_failure(job_id, result.by, result.error)
                return
            files.verify(result, slab)
        except StoreError:
            telemetry.REFUSED_RESULTS.inc()
            raise
        files.keep(slab, content)
        self.board.slab_done(job_id, slab, result.by, monotonic() if from_fog else None)
        telemetry.SLABS.labels(result.by).inc()
        self._finisher.wake()
        self._progressed()

    def note_failure(self, job_id: str, performer: str, kind: str) -> None:
        self.board.slab_failed(job_id, performer, kind, monotonic())
        log("slab failed", job=job_id, by=performer, error=kind)
        self._changed()

    def _resume(self) -> None:
        """Put on the board what the journal says is being computed, as after a restart."""
        with self._turn:
            for job in self.data.journal.undelivered("computing", but=self._files):
                if self._retries.is_due(job.id):
                    self._guarded(job, None, partial(self._begin, job))

    def _step_first(
        self, candidates: Callable[[], list[Progress]], step: Callable[[Progress, JobFiles], None]
    ) -> bool:
        """Take one step with the first candidate that is not waiting for a retry."""
        with self._turn:
            due = [
                (p, self._files[p.job.id]) for p in candidates() if self._retries.is_due(p.job.id)
            ]
        for progress, files in due[:1]:
            self._guarded(progress.job, files, partial(step, progress, files))
        return bool(due)

    @contextmanager
    def _attempt(self, job: Job) -> Iterator[None]:
        """Counted beforehand, so that a scan which kills the process does not do so for ever."""
        journal = self.data.journal
        job = journal.get(job.id) or job
        if job.cancelled:
            raise CancelledError(*CANCELLED.args)
        if job.attempts >= MAX_ATTEMPTS:
            raise FogError(
                f"Work on this scan went wrong {job.attempts} times",
                "Check the gateway's disk and memory.",
            )
        journal.note(job.id, attempts=job.attempts + 1)
        try:
            yield
        except PASSING:
            journal.note(job.id, attempts=job.attempts)
            raise

    def _store(self, job: Job) -> None:
        journal = self.data.journal
        if job.error:
            self._end_unanalysed(job, "refused", job.error, None)
            return
        with self._attempt(job):
            source = (files := JobFiles(self.data, self.models, job)).write_store()
        job = journal.describe(job.id, source.identity, source.series_uids, len(source.references))
        if not self._merged(
            job, lambda earlier: files.has_same_scan_as(JobFiles(self.data, self.models, earlier))
        ):
            self._begin(journal.start_computing(job.id, files.bundle.sha256))

    def _merged(self, job: Job, is_repeat_of: Callable[[Job], bool]) -> bool:
        """Each later series of a study makes a job. One that would repeat the last answer goes into that job."""
        earlier = self.data.journal.get(job.supersedes) if job.supersedes else None
        if earlier and may_merge(job, earlier) and is_repeat_of(earlier):
            with suppress(JobStateError):  # one of the two has just been cancelled
                self.data.merge(job, earlier)
                log("merged", job=job.id, into=earlier.id)
                self._changed()
                return True
        return False

    def _begin(self, job: Job) -> None:
        files = JobFiles(self.data, self.models, job)
        contents = files.store.contents
        slices, rows, columns = contents.grid.shape
        megapixels = min(slices, SLAB_SLICES) * rows * columns / 1e6
        progress = Progress(
            job=job,
            slabs=contents.slabs,
            slab_megapixels=megapixels,
            slab_bytes=contents.slab_bytes,
            waiting_since=monotonic() - job.waited_s(),
            progress_at=monotonic(),
            done=files.verified_results(),
        )
        with self._turn:
            self._files[job.id] = files
            self.board.add(progress)
            self.board.set_job(self.data.journal.get(job.id) or job)  # it may have been cancelled
        log("computing", job=job.id, slabs=contents.slabs)
        self._changed()

    def _label(self, progress: Progress, files: JobFiles) -> None:
        job, slab, began = progress.job.id, progress.waiting[-1], monotonic()
        self.board.set_reason(
            job, "the fog made no progress" if self.fog_reachable() else "the gateway works alone"
        )
        result, megapixels = label_slab(
            *files.store.slab_files(slab), job, slab, files.bundle, by=self.name
        )
        self.megapixels_per_s = megapixels / max(monotonic() - began, 1e-3)
        self.accept(job, slab, result.to_bytes(), from_fog=False)

    def _finish(self, progress: Progress, files: JobFiles) -> None:
        with self._attempt(progress.job):
            report = files.write_result()
            self._end(progress.job, "done", finding=Finding.of(report))

    def _guarded(self, job: Job, files: JobFiles | None, step: Callable[[], None]) -> None:
        """Whatever goes wrong, the job is tried again, repaired or ended with its cause. It is never dropped."""
        try:
            try:
                step()
            except PASSING:
                raise
            except Exception as error:
                if isinstance(error, StoreError) or self._files.get(job.id) is not files:
                    self._repair(job.id, files, error)
                else:
                    self._refuse(job, error)
        except PASSING as error:
            log_error("job postponed", error, job=job.id)
            self._retries.postpone(job.id)

    def _refuse(self, job: Job, error: Exception) -> None:
        log_error("job not analysed", error, job=job.id)
        path = JobFiles(self.data, self.models, job).input
        cause, study = str(explained(error)).replace(str(path), job.name), study_of(path, error)
        if study and not job.images:
            job = self.data.journal.describe(job.id, study)
        if not isinstance(error, ScanError):
            self._end_unanalysed(job, "failed", cause, study)
        elif not self._merged(job, lambda earlier: earlier.error == cause):
            self._end_unanalysed(job, "refused", cause, study)

    def _end_unanalysed(self, job: Job, state: State, cause: str, study: Identity | None) -> None:
        with self._turn:  # so that no cancellation comes between the files and the journal
            if not (now := self.data.journal.get(job.id)) or now.state in ENDED:
                return
            if now.cancelled:
                state, cause = "cancelled", str(CANCELLED)
            save_refusal(JobFiles(self.data, self.models, job).emptied_result(), cause, study)
            self._end(job, state, error=cause)

    def _repair(self, job_id: str, files: JobFiles | None, error: Exception) -> None:
        with self._turn:
            if (
                self._files.get(job_id) is files
            ):  # else another thread has ended or repaired the job meanwhile
                log_error("store damaged", error, job=job_id)
                with suppress(JobStateError):  # it was still being stored, or has ended
                    self.data.journal.store_again(job_id)
                self._take_off_board(job_id)

    def _end(self, job: Job, state: State, **outcome: Unpack[Outcome]) -> None:
        """The journal first: should that fail, the job is still on the board."""
        if progress := self.board.get(job.id):
            outcome["reason"], outcome["slabs_by"] = progress.reason, progress.slabs_by
        outcome["hooks_due"] = tuple(hook.url for hook in self.data.settings.webhooks)
        with self._turn:
            ended = self.data.journal.end(job.id, state, **outcome)
            self._take_off_board(job.id)
        for notify in self.on_end:
            notify(ended)
        self._progressed()
        telemetry.JOBS.labels(state).inc()
        telemetry.JOB_SECONDS.observe(ended.seconds or 0)
        log(state, job=job.id, reason=ended.reason, slabs_by=ended.slabs_by)

    def _take_off_board(self, job_id: str) -> None:
        self.board.remove(job_id)
        self._files.pop(job_id, None)
        self._retries.forget(job_id)
        self._changed()

    def _changed(self) -> None:
        for notify in (*(loop.wake for loop in self.loops), *self.on_change, self._progressed):
            notify()

    def _progressed(self) -> None:
        for notify in self.on_progress:
            notify()


def _give_up(progress: Progress, files: JobFiles) -> None:
    causes = ", ".join(f"{kind} on {by}" for by, kind in progress.failed_on.items())
    raise FogError(
        f"A slab failed wherever it ran ({causes})", "See the logs there, then send the scan again."
    )
