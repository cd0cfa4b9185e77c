"""Where a gateway keeps things. Names in it are random ids and hashes."""

import filecmp
import shutil
import sqlite3
import stat
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from threading import Lock
from time import monotonic

from pandfog.errors import FogError, OutputError
from pandfog.fog.settings import AgentSettings, GatewaySettings
from pandfog.results import folder as files
from pandfog.storage.files import copy_whole, flush
from pandfog.storage.ownership import remove_ours
from pandfog_edge.jobs.job import Job
from pandfog_edge.jobs.journal import Journal
from pandfog_edge.wakeup import PORT_FILE, wake_gateway

UNACKNOWLEDGED, UNWANTED, SUPERSEDED = "unacknowledged", "unwanted", "SUPERSEDED.txt"
ABANDONED_AFTER_S = 6 * 3600
PRIVATE = ("jobs", "models", "uploads", "tls", PORT_FILE, "journal.sqlite*", "access.sqlite*")


class DataFolder:
    def __init__(self, settings: AgentSettings) -> None:
        if settings.gateway is None:
            raise FogError(
                "This box is no gateway: its settings have no [gateway] section",
                "Run this on a gateway.",
            )
        self.settings: GatewaySettings = settings.gateway
        self.delivering = Lock()
        """Held while a job is delivered, so that none is deleted meanwhile."""
        self.gathering = Lock()
        """Held while an image is added to a study, so that the study's earlier job stays where it is."""
        self._first_seen: dict[Path, float] = {}
        self.root = root = settings.data
        self.jobs, self.models, self.status = root / "jobs", root / "models", root / "status.json"
        self.results = self.settings.results or root / "results"
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            for folder in (self.jobs, self.models):
                folder.mkdir(mode=0o700, exist_ok=True)
            self._make_private()
        except OSError as error:
            raise OutputError(
                f"The data folder {root} can't be used ({error.strerror})",
                "Run as its owner, or set `data` to another.",
            ) from error

    def _make_private(self) -> None:
        """Whoever made the folder. The group can still reach results inside it, if it could before."""
        reaching = stat.S_IXGRP if self.results.is_relative_to(self.root) else 0
        _take_away(self.root, (stat.S_IRWXG | stat.S_IRWXO) & ~reaching)
        _take_away(self.results, stat.S_IRWXO)
        for pattern in PRIVATE:
            for path in self.root.glob(pattern):
                _take_away(path, stat.S_IRWXG | stat.S_IRWXO)

    def make_results_folder(self) -> None:
        """For its owner and its group alone: the names in it, too, may be patients'."""
        try:
            self.results.mkdir(mode=0o770, parents=True, exist_ok=True)
        except OSError as error:
            raise OutputError(
                f"Can't write to {self.results} ({error.strerror})",
                "Check its disk, or gateway.results.",
            ) from error

    @cached_property
    def journal(self) -> Journal:
        return Journal(self.root / "journal.sqlite")

    def job(self, job_id: str) -> Path:
        return self.jobs / job_id

    def result(self, job_id: str) -> Path:
        return self.job(job_id) / "result"

    def delivered_copy(self, job: Job) -> Path:
        return self.results / f"{files.folder_name(job.name)}-{job.id[:8]}"

    @contextmanager
    def adding(self, job: Job, add: Callable[[Job], object] | None = None) -> Iterator[Path]:
        """A new job's folder to fill. It is then flushed, and the job journalled: by `add`, if given."""
        folder = self.job(job.id)
        try:
            folder.mkdir()
            (folder / UNACKNOWLEDGED).touch()
            yield folder
            for path in (*folder.rglob("*"), folder, self.jobs):
                flush(path)
            with self.journal.transaction():
                (add or self.journal.add)(job)
        except Exception:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        (folder / UNACKNOWLEDGED).unlink(missing_ok=True)
        wake_gateway(self.root)

    def remove(
        self, job_id: str, may_go: Callable[[Job], bool] = lambda job: True, *, keep_copies: bool
    ) -> list[Job]:
        """Remove a job and all that it has replaced, with their scans, as `Journal.remove` allows. Returns them.

        In the results folder, only files that are still as they were delivered are removed.
        """
        with self.delivering, self.gathering:
            with self.journal.transaction():
                jobs = self.journal.remove(job_id, may_go)
                for job in jobs:
                    self._mark_unwanted(job)
                    if not keep_copies:
                        remove_ours(
                            self.delivered_copy(job),
                            (SUPERSEDED, *files.file_names(self.result(job.id))),
                            is_delivered_file,
                        )
            for job in jobs:
                self._remove_folder(self.job(job.id))
        return jobs

    def merge(self, job: Job, earlier: Job) -> None:
        """Give a job's files to the earlier one whose answer it would repeat, and forget it."""
        source, target = self.job(job.id) / job.input, self.job(earlier.id) / earlier.input
        with self.gathering:
            # Copied, so that after a power cut the job still has all of its own.
            for file in source.iterdir() if source.is_dir() else [source]:
                copy = target / file.name if source.is_dir() else target
                if not (copy.exists() and filecmp.cmp(file, copy, shallow=False)):
                    copy_whole(file, copy)
            self._mark_unwanted(job)
            self.journal.merge(job.id, earlier.id)
            self._remove_folder(self.job(job.id))

    def sweep(self) -> None:
        """Remove the folders that a crash left with no job: scans never acknowledged, and removals half done."""
        markers = [
            marker for name in (UNACKNOWLEDGED, UNWANTED) for marker in self.jobs.glob(f"*/{name}")
        ]
        for marker in markers:
            # `pandfog submit` may be filling it this moment.
            waited_s = monotonic() - self._first_seen.setdefault(marker, monotonic())
            if (marker.name == UNWANTED or waited_s > ABANDONED_AFTER_S) and not self.journal.get(
                marker.parent.name
            ):
                self._remove_folder(marker.parent)
        self._first_seen = {marker: self._first_seen[marker] for marker in markers}

    def _mark_unwanted(self, job: Job) -> None:
        with suppress(FileNotFoundError):
            (self.job(job.id) / UNWANTED).touch()

    def _remove_folder(self, folder: Path) -> None:
        """The marker goes last, so that `sweep` finishes what is cut off."""
        with suppress(FileNotFoundError):
            for path in sorted(
                folder.iterdir(), key=lambda path: path.name in (UNACKNOWLEDGED, UNWANTED)
            ):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            folder.rmdir()

    def require_room(self, incoming_bytes: int = 0) -> None:
        """A scan needs room for itself, its zarr store and its results."""
        free_gb = (shutil.disk_usage(self.root).free - 4 * incoming_bytes) / 1e9
        if free_gb < self.settings.min_free_gb:
            raise OutputError(
                f"The scan would leave under {self.settings.min_free_gb:g} GB free in {self.root}",
                "Free some space, or lower gateway.keep_days.",
            )

    @contextmanager
    def held(self) -> Iterator[None]:
        """One gateway a folder. SQLite's lock works on every system, and dies with its process."""
        with closing(
            sqlite3.connect(self.root / "lock.sqlite", timeout=0.3, isolation_level=None)
        ) as lock:
            try:
                lock.execute("BEGIN EXCLUSIVE")
            except sqlite3.OperationalError as error:
                raise FogError(
                    f"Another agent is using {self.root}",
                    "Stop it, or set `data` to another folder.",
                ) from error
            yield

    def has_gateway(self) -> bool:
        with closing(sqlite3.connect(self.root / "lock.sqlite", timeout=0)) as lock:
            try:
                lock.execute("PRAGMA schema_version")
            except sqlite3.OperationalError:
                return True
        return False


def is_delivered_file(path: Path) -> bool:
    """For the copies that release 0.1.0 delivered, which have no record of their hashes."""
    return (
        path.read_bytes().startswith(b"See ")
        if path.name == SUPERSEDED
        else files.is_result_file(path)
    )


def _take_away(path: Path, permissions: int) -> None:
    """Not from a folder that is everyone's, such as /tmp. Where it can't be done, `pandfog doctor` says so."""
    with suppress(OSError):
        mode = stat.S_IMODE(path.stat().st_mode)
        if mode & permissions and not mode & stat.S_ISVTX:
            path.chmod(mode & ~permissions)
