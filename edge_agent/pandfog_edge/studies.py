"""Images that arrive one by one. A study is complete after a quiet time; a late image starts a redo."""

import hashlib
import shutil
from threading import Lock
from time import monotonic, time

from pydicom.dataset import Dataset

from pandfog.errors import one_line
from pandfog.files import flush, write_whole
from pandfog.scans.headers import text
from pandfog_edge.data_folder import DataFolder
from pandfog_edge.journal import Job
from pandfog_edge.telemetry import log


def study_key(study_uid: str) -> str:
    return hashlib.sha256(study_uid.encode()).hexdigest()


class Studies:
    def __init__(self, data: DataFolder) -> None:
        self._data, self._lock = data, Lock()
        self._last_image_at: dict[str, float] = {}

    def receive(self, header: Dataset, content: bytes) -> None:
        """When this returns, the image is on the disk and its job in the journal."""
        study = study_key(text(header, "StudyInstanceUID"))
        name = hashlib.sha256(text(header, "SOPInstanceUID").encode() or content).hexdigest()[:32] + ".dcm"
        self._data.require_room(len(content))
        with self._lock:
            gathered = [job for job in self._data.journal.of_study(study) if job.input == "input"]
            job = gathered[-1] if gathered else None
            if job is None or job.state != "receiving":
                earlier = job and self._data.job(job.id) / job.input / name
                if job and earlier and job.state != "failed" and earlier.exists() and earlier.read_bytes() == content:
                    return
                job = self._open(header, study, job)
            write_whole(self._data.job(job.id) / job.input / name, content)
            self._last_image_at[job.id] = monotonic()

    def close_quiet(self) -> None:
        """After a restart, the quiet time starts again."""
        with self._lock:
            for job in self._data.journal.undelivered("receiving"):
                if monotonic() - self._last_image_at.setdefault(job.id, monotonic()) >= self._data.settings.quiet_s:
                    self._data.journal.update(job.id, state="received", received_at=time())
                    del self._last_image_at[job.id]
                    log("received", job=job.id)

    def _open(self, header: Dataset, study: str, earlier: Job | None) -> Job:
        name = one_line(" ".join(text(header, keyword) for keyword in ("StudyDate", "PatientID")))
        job = Job(name=name or "study", state="receiving", study=study)
        folder = self._data.job(job.id) / job.input
        if earlier:
            shutil.copytree(self._data.job(earlier.id) / earlier.input, folder)
        else:
            folder.mkdir(parents=True)
        for path in (*folder.iterdir(), folder, folder.parent, self._data.jobs):
            flush(path)
        self._data.journal.add(job)
        return job
