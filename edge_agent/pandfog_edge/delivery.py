"""Ended jobs go to the results folder and the PACS, again and again until taken, and only then grow old."""

import shutil
from pathlib import Path
from time import monotonic, time

from pandfog.errors import PandfogError
from pandfog.files import write_whole
from pandfog.results.folder import copy_result, folder_name
from pandfog_edge.data_folder import DataFolder
from pandfog_edge.journal import ENDED, Job
from pandfog_edge.telemetry import UNDELIVERED, log, log_error

RETRY_S = (1.0, 300.0)
DAY_S = 86400


class Courier:
    def __init__(self, data: DataFolder) -> None:
        self._data = data
        self._retries: dict[str, tuple[float, float]] = {}

    def deliver(self) -> None:
        jobs = self._data.journal.undelivered(*ENDED)
        UNDELIVERED.set(len(jobs))
        for job in jobs:
            due, pause_s = self._retries.get(job.id, (0.0, RETRY_S[0]))
            if monotonic() >= due:
                try:
                    self._deliver(job)
                    self._retries.pop(job.id, None)
                except (PandfogError, OSError) as error:
                    log_error("delivery failed", error, job=job.id)
                    self._retries[job.id] = monotonic() + pause_s, min(2 * pause_s, RETRY_S[1])

    def remove_old(self) -> None:
        """A failed job's scan is kept for good: it may be the only copy, and has had no answer."""
        journal = self._data.journal
        for job in journal.delivered_before(time() - self._data.settings.keep_days * DAY_S):
            if job.state != "failed":
                journal.remove(job.id)
                shutil.rmtree(self._data.job(job.id), ignore_errors=True)

    def destination(self, job: Job) -> Path:
        return self._data.results / f"{folder_name(job.name)}-{job.id[:8]}"

    def _waits_for_earlier(self, job: Job) -> bool:
        """A redo must be the last that the PACS hears of its study."""
        earlier = self._data.journal.get(job.supersedes) if job.supersedes else None
        return earlier is not None and not earlier.delivered

    def _deliver(self, job: Job) -> None:
        journal, result, pacs = self._data.journal, self._data.result(job.id), self._data.settings.pacs
        if not job.copied:
            copy_result(result, self.destination(job))
            if job.supersedes and (earlier := journal.get(job.supersedes)) and self.destination(earlier).is_dir():
                write_whole(
                    self.destination(earlier) / "SUPERSEDED.txt", f"See {self.destination(job).name}\n".encode()
                )
            job = journal.update(job.id, copied=True)
        if self._waits_for_earlier(job):
            return
        if pacs and (files := [file for name in pacs.send if (file := result / f"{name}.dcm").exists()]):
            from pandfog_edge.pacs import store

            store(pacs, files)
        journal.update(job.id, delivered=True)
        log("delivered", job=job.id)
