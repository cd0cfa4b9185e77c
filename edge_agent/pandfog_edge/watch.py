"""The watched folder. Each file or folder in it is a scan, taken once it has stopped changing, and left where it is."""

import hashlib
import os
from pathlib import Path
from time import monotonic, time

from pandfog.errors import DamagedScanError, ScanError, one_line
from pandfog.results.refusal import save_refusal
from pandfog.scans.headers import damage_named, looks_like_dicom, read_dataset
from pandfog.scans.members import fingerprint, is_litter, list_members, walk
from pandfog.scans.tags import text
from pandfog_edge.data_folder import DataFolder
from pandfog_edge.intake import take_in
from pandfog_edge.journal import Job
from pandfog_edge.studies import Studies
from pandfog_edge.telemetry import log_error

UNFINISHED = (".part", ".partial", ".tmp", ".crdownload", ".filepart", "thumbs.db", "desktop.ini", "dicomdir")
RECHECK_S = 30.0
"""What has been taken is looked through this seldom, unless its own time changes."""


class Watcher:
    def __init__(self, folder: Path, data: DataFolder, studies: Studies) -> None:
        self._folder, self._data, self._studies = folder, data, studies
        self._taken = data.journal.watched()
        self._unchanged_since: dict[str, tuple[str, float]] = {}
        self._settled: dict[str, tuple[int, float]] = {}

    def look(self) -> None:
        for path in sorted(self._folder.iterdir()):
            if not is_litter(path.name) and not path.name.lower().endswith(UNFINISHED):
                try:
                    self._consider(path, hashlib.sha256(os.fsencode(path.name)).hexdigest())
                except Exception as error:  # it stays in the folder, and is tried again
                    log_error("watched scan not taken", error)

    def _consider(self, path: Path, entry: str) -> None:
        modified, now = path.stat().st_mtime_ns, monotonic()
        if (settled := self._settled.pop(entry, None)) and settled[0] == modified and now - settled[1] < RECHECK_S:
            self._settled[entry] = settled
            return
        if (current := fingerprint(path)) == self._taken.get(entry):
            self._settled[entry] = modified, now
            return
        previous, since = self._unchanged_since.get(entry, ("", now))
        if previous != current or (path.is_dir() and not any(walk(path))):  # an empty folder is yet to be filled
            self._unchanged_since[entry] = current, now
        elif now - since >= self._data.settings.quiet_s:
            del self._unchanged_since[entry]
            self._take(path, entry, current)
            self._taken[entry] = current

    def _take(self, path: Path, entry: str, current: str) -> None:
        journal = self._data.journal
        try:
            if not self._take_loose_image(path):
                take_in(self._data, path, with_job=lambda: journal.set_watched(entry, current))
                return
        except ScanError as error:  # too large to copy, for one
            job = Job(name=one_line(path.name), state="refused", error=str(error), ended_at=time())
            with self._data.adding(job):
                save_refusal(self._data.result(job.id), str(error), None)
        journal.set_watched(entry, current)

    def _take_loose_image(self, path: Path) -> bool:
        """DICOM files dropped straight into the folder are gathered by study, like those from a scanner."""
        members = list_members(path) if path.is_file() else []
        if [member.name for member in members] != [path.name]:
            return False
        try:
            with damage_named(member := members[0]), member.open() as file:
                header = read_dataset(file, member, pixels=False) if looks_like_dicom(file, member) else None
                if header is None or not (text(header, "StudyInstanceUID") or text(header, "SeriesInstanceUID")):
                    return False
        except DamagedScanError:
            return False
        self._studies.receive(header, path.read_bytes())
        return True
