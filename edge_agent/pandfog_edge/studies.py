"""Studies: gathering images that arrive one by one, and which earlier job a new one supersedes."""

import hashlib
import shutil
from mmap import mmap
from pathlib import Path
from threading import Lock
from time import monotonic, time

from pydicom.dataset import Dataset

from pandfog.errors import one_line
from pandfog.files import write_whole
from pandfog.results.wording import person
from pandfog.scans.headers import not_a_ct_slice
from pandfog.scans.tags import text
from pandfog.source import Source
from pandfog_edge.data_folder import DataFolder
from pandfog_edge.journal import Job, Journal
from pandfog_edge.telemetry import log

IMAGES = "images"
SCOUT_PATIENCE = 20
"""A scanner sends its scout minutes before the scan. A study with no slices yet waits this many quiet times."""


def lineage(journal: Journal, job: Job, source: Source) -> dict[str, object]:
    """A job supersedes the last from the same series or folder of its study, unless it has fewer slices."""
    patient = f"{person(source.identity.patient_name)} {source.identity.patient_id}".strip()
    if not source.identity.study_uid:
        return {"patient": patient}
    study, series, slices = (
        _digest(source.identity.study_uid),
        _digest(source.identity.series_uid),
        len(source.references),
    )
    earlier = [
        other.id
        for other in journal.of_study(study)
        if other.received_at < job.received_at
        and other.state in ("computing", "done")
        and (other.chosen_series == series or (other.name, other.series) == (job.name, job.series))
        and other.slices <= slices
        and other.patient == patient
    ]
    supersedes = job.supersedes or next(reversed(earlier), None)
    return {"patient": patient, "study": study, "chosen_series": series, "slices": slices, "supersedes": supersedes}


class Studies:
    """A study is complete after a quiet time. A late slice starts a redo of all its images, which supersedes."""

    def __init__(self, data: DataFolder) -> None:
        self._data, self._lock = data, Lock()
        self._last_image_at: dict[str, float] = {}
        self._without_slices: set[str] = set()

    def receive(self, header: Dataset, content: bytes | mmap) -> str:
        """When this returns its job's id, the image is on the disk and the job in the journal."""
        stand_ins = [
            text(header, keyword) for keyword in ("PatientID", "PatientName", "StudyDate", "SeriesInstanceUID")
        ]
        study, is_slice = _digest(text(header, "StudyInstanceUID") or repr(stand_ins)), not not_a_ct_slice(header)
        name = _digest(text(header, "SOPInstanceUID") or hashlib.sha256(content).hexdigest())[:32] + ".dcm"
        self._data.require_room(len(content))
        with self._lock:
            job = next((j for j in reversed(self._data.journal.of_study(study)) if j.input == IMAGES), None)
            if job is None or job.state != "receiving":
                if job and (not is_slice or self._has(job, name, content)):
                    return job.id
                job = self._open(header, study, job)
                self._without_slices.add(job.id)
            write_whole(self._data.job(job.id) / IMAGES / name, content)
            self._last_image_at[job.id] = monotonic()
            if is_slice:
                self._without_slices.discard(job.id)
        return job.id

    def close_quiet(self) -> None:
        """After a restart, the quiet time starts again."""
        with self._lock:
            for job in self._data.journal.undelivered("receiving"):
                quiet_s = self._data.settings.quiet_s * (SCOUT_PATIENCE if job.id in self._without_slices else 1)
                if monotonic() - self._last_image_at.setdefault(job.id, monotonic()) >= quiet_s:
                    self._data.journal.update(job.id, state="received", received_at=time())
                    del self._last_image_at[job.id]
                    self._without_slices.discard(job.id)
                    log("received", job=job.id)

    def _has(self, job: Job, name: str, content: bytes | mmap) -> bool:
        """Sending a failed study again is how a scanner's operator asks for another try."""
        earlier = self._data.job(job.id) / IMAGES / name
        return job.state not in ("failed", "cancelled") and earlier.exists() and _same(earlier, content)

    def _open(self, header: Dataset, study: str, earlier: Job | None) -> Job:
        name = one_line(" ".join(text(header, keyword) for keyword in ("StudyDate", "PatientID")))
        job = Job(name=name or "study", state="receiving", input=IMAGES, study=study, supersedes=earlier and earlier.id)
        with self._data.adding(job) as folder:
            (folder / IMAGES).mkdir()
            if earlier and (images := self._data.job(earlier.id) / IMAGES).exists():
                shutil.copytree(images, folder / IMAGES, dirs_exist_ok=True)
        return job


def _same(path: Path, content: bytes | mmap) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest() == hashlib.sha256(content).digest()


def _digest(value: str) -> str:
    return hashlib.sha256(value.encode()).hexdigest()
