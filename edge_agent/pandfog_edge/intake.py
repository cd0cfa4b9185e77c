"""Taking a scan in: a copy on the gateway's disk and a job in its journal, before anyone is told that it arrived."""

import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path

from pandfog.errors import OutputError, UnreadableError, one_line
from pandfog.files import flush
from pandfog.scans import require_exists
from pandfog.scans.members import export_root, fingerprint, list_members
from pandfog_edge.data_folder import DataFolder
from pandfog_edge.journal import Job
from pandfog_edge.telemetry import log

KEPT_SUFFIXES = (".nii.gz", ".nii", ".zip", ".dcm", ".png", ".jpg")


def take_in(
    data: DataFolder,
    path: Path,
    *,
    urgent: bool = False,
    series: str | None = None,
    with_job: Callable[[], None] = lambda: None,
) -> Job:
    """Copy a file or folder and journal it. `with_job` runs in the same transaction. The source is only read."""
    path = export_root(require_exists(path))
    suffix = ".zip" if path.is_dir() else next((s for s in KEPT_SUFFIXES if path.name.lower().endswith(s)), "")
    job = Job(name=one_line(path.resolve().name), input=f"input{suffix}", urgent=urgent, series=series)
    target = data.job(job.id) / job.input
    try:
        _copy(data, path, target)
        job = job.model_copy(update={"fingerprint": fingerprint(path)})
        for written in (target, target.parent, data.jobs):
            flush(written)
        with data.journal.transaction():
            data.journal.add(job)
            with_job()
    except BaseException as error:
        shutil.rmtree(target.parent, ignore_errors=True)
        if not isinstance(error, OSError):
            raise
        kind = UnreadableError if str(error.filename).startswith(str(path.absolute())) else OutputError
        raise kind(
            f"{path} can't be copied to the gateway ({error.strerror})", "Check permissions and disks."
        ) from error
    log("received", job=job.id)
    return job


def _copy(data: DataFolder, path: Path, target: Path) -> None:
    members = list_members(path)  # which also holds it to the limits
    data.require_room(sum(member.size for member in members))
    target.parent.mkdir()
    if not path.is_dir():
        shutil.copyfile(path.absolute(), target)
        return
    with zipfile.ZipFile(target, "w") as archive:  # one file to flush, not thousands
        for member in members:
            with member.open() as source, archive.open(one_line(member.name), "w", force_zip64=True) as copy:
                shutil.copyfileobj(source, copy, 2**20)
