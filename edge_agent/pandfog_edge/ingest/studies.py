"""Gathering into studies the images that arrive one by one."""

import hashlib
import shutil
from contextlib import suppress
from mmap import mmap
from pathlib import Path
from time import monotonic

import pydicom
from pydicom.dataset import Dataset

from pandfog.errors import one_line
from pandfog.scans.headers import not_a_ct_slice, patient_of
from pandfog.scans.tags import text, values
from pandfog.storage.files import write_whole
from pandfog_edge.jobs.data_folder import DataFolder
from pandfog_edge.jobs.job import Job, digest
from pandfog_edge.telemetry import log
from pandfog_edge.wakeup import wake_gateway

PLACE_KEYWORDS = ["ImagePositionPatient", "ImageOrientationPatient"]
IMAGES = "images"
SCOUT_PATIENCE = 20
"""A scanner sends its scout minutes before the scan. A study with no slices yet waits this many quiet times."""


class Studies:
    """A study is complete after a quiet time. A late slice starts a new job with all its images, which supersedes.

    Images of one study that name another patient are gathered apart. The journal then finds out if they correct it.
    """

    def __init__(self, data: DataFolder) -> None:
        self._data = data
        self._last_image_at: dict[str, float] = {}
        self._without_slices: set[str] = set()

    def receive(self, header: Dataset, content: bytes | mmap) -> str:
        """When this returns its job's id, the image is on the disk and the job in the journal."""
        stand_ins = [
            text(header, keyword)
            for keyword in ("PatientID", "PatientName", "StudyDate", "SeriesInstanceUID")
        ]
        study, is_slice = (
            digest(text(header, "StudyInstanceUID") or repr(stand_ins)),
            not not_a_ct_slice(header),
        )
        self._data.require_room(len(content))
        with self._data.gathering:
            job = self._latest_job(study, header, content)
            if job is None or job.state != "receiving":
                if job and (not is_slice or self._has(job, header, content)):
                    return job.id
                job = self._open(header, study, job)
                self._without_slices.add(job.id)
            write_whole(self._place(job, header, content), content)
            self._last_image_at[job.id] = monotonic()
            if is_slice:
                self._without_slices.discard(job.id)
        return job.id

    def close_quiet(self) -> None:
        """After a restart, the quiet time starts again."""
        with self._data.gathering:
            for job in self._data.journal.undelivered("receiving"):
                quiet_s = self._data.settings.quiet_s * (
                    SCOUT_PATIENCE if job.id in self._without_slices else 1
                )
                if monotonic() - self._last_image_at.setdefault(job.id, monotonic()) >= quiet_s:
                    self._data.journal.close_study(job.id)
                    del self._last_image_at[job.id]
                    self._without_slices.discard(job.id)
                    wake_gateway(self._data.root)
                    log("received", job=job.id)

    def _latest_job(self, study: str, header: Dataset, content: bytes | mmap) -> Job | None:
        """The job with this patient's images of the study, which this image joins or follows.

        There is none if they have been sent as another patient's since. This image then starts
        afresh, to be judged as a correction of that one.
        """
        jobs, patient = self._data.journal.of_study(study), patient_of(header)
        sent_as_another = False
        for job in reversed([job for job in jobs if job.input == IMAGES]):
            if job.patient.conflicts_with(patient):
                sent_as_another |= not job.withdrawn and self._place(job, header, content).exists()
            elif job.state == "receiving":
                return job
            elif job.withdrawn:  # part of a series that came after the correction may be completed
                came_after = any(
                    o.id == job.superseded_by and o.arrival < job.arrival for o in jobs
                )
                return job if came_after else None
            else:
                return None if sent_as_another else job
        return None

    def _has(self, job: Job, header: Dataset, content: bytes | mmap) -> bool:
        """Sending a failed study again is how a scanner's operator asks for another try."""
        earlier = self._place(job, header, content)
        return (
            job.state not in ("failed", "cancelled")
            and earlier.exists()
            and _same(earlier, content)
        )

    def _place(self, job: Job, header: Dataset, content: bytes | mmap) -> Path:
        """An image sent again replaces its earlier copy. Another that merely has the same UID does not."""
        folder = self._data.job(job.id) / IMAGES
        instance = text(header, "SOPInstanceUID") or hashlib.sha256(content).hexdigest()
        path = folder / f"{digest(instance)[:32]}.dcm"
        with suppress(Exception):  # no earlier copy, or one that pydicom can't read
            if _position(pydicom.dcmread(path, specific_tags=PLACE_KEYWORDS)) != _position(header):
                return folder / f"{digest(instance + _position(header))[:32]}.dcm"
        return path

    def _open(self, header: Dataset, study: str, earlier: Job | None) -> Job:
        name = one_line(" ".join(text(header, keyword) for keyword in ("StudyDate", "PatientID")))
        job = Job(
            name=name or "study",
            state="receiving",
            input=IMAGES,
            unattended=True,
            study=study,
            patient=patient_of(header),
            supersedes=earlier.id if earlier else None,
        )
        with self._data.adding(job) as folder:
            (folder / IMAGES).mkdir()
            if earlier and (images := self._data.job(earlier.id) / IMAGES).exists():
                shutil.copytree(images, folder / IMAGES, dirs_exist_ok=True)
        return job


def _position(header: Dataset) -> str:
    return repr(
        [
            [round(float(value), 2) for value in values(header, keyword)]
            for keyword in PLACE_KEYWORDS
        ]
    )


def _same(path: Path, content: bytes | mmap) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest() == hashlib.sha256(content).digest()
