"""The watched folder, in which each file or subfolder is a scan.

A scan is copied to the gateway once it has stopped changing. The original stays where it is.
"""

import hashlib
import os
from functools import partial
from pathlib import Path
from time import monotonic

from pandfog.errors import DamagedScanError, ScanError, one_line
from pandfog.results import batch
from pandfog.results import folder as files
from pandfog.results.contact_sheet import CONTACT_SHEET, is_contact_sheet
from pandfog.scans.archives import is_litter
from pandfog.scans.dicom import is_our_own
from pandfog.scans.headers import damage_named, looks_like_dicom, read_dataset
from pandfog.scans.members import export_root, fingerprint, list_members, walk
from pandfog.scans.tags import text
from pandfog.scans.volume_files import format_of
from pandfog.storage.ownership import is_ours
from pandfog_edge.ingest.intake import add, take_in
from pandfog_edge.ingest.studies import Studies
from pandfog_edge.jobs.data_folder import SUPERSEDED, DataFolder, is_delivered_file
from pandfog_edge.jobs.job import Job
from pandfog_edge.telemetry import log_error

UNFINISHED_SUFFIXES = (".part", ".partial", ".tmp", ".crdownload", ".filepart")
INDEX_FILES = ("thumbs.db", "desktop.ini", "dicomdir")
RECHECK_S = 30.0
"""How often an ingested entry is checked again while its modification time is unchanged."""


class Watcher:
    """Polls the watched folder for new and changed scans."""

    def __init__(self, folder: Path, data: DataFolder, studies: Studies) -> None:
        self._folder, self._data, self._studies = folder, data, studies
        self._taken = data.journal.watched()
        self._unchanged_since: dict[str, tuple[str, float]] = {}
        self._settled: dict[str, tuple[int, float]] = {}

    def look(self) -> None:
        """Check each entry of the folder once, and ingest those that are ready."""
        for path in sorted(self._folder.iterdir()):
            if not _is_ignored(path):
                try:
                    self._consider(path, hashlib.sha256(os.fsencode(path.name)).hexdigest())
                except Exception as error:  # it stays in the folder, and is tried again
                    log_error("watched scan not taken", error)

    def _consider(self, path: Path, entry: str) -> None:
        """Ingest an entry if it is new or modified, and has not changed for `quiet_s`."""
        modified, now = path.stat().st_mtime_ns, monotonic()
        settled = self._settled.pop(entry, None)
        if settled and settled[0] == modified and now - settled[1] < RECHECK_S:
            self._settled[entry] = settled
            return
        current = fingerprint(path, _is_part_of_a_result)
        if current == self._taken.get(entry):
            self._settled[entry] = modified, now
            return
        previous, since = self._unchanged_since.get(entry, ("", now))
        # A folder that holds nothing but results has no scan yet, so it keeps waiting.
        if previous != current or (path.is_dir() and all(map(_is_part_of_a_result, walk(path)))):
            self._unchanged_since[entry] = current, now
        elif now - since >= self._data.settings.quiet_s:
            del self._unchanged_since[entry]
            self._take(path, entry, current)
            self._taken[entry] = current

    def _take(self, path: Path, entry: str, current: str) -> None:
        """Ingest an entry. If it can't be copied as a scan, add a job that records the error."""
        journal = self._data.journal
        try:
            if not self._take_loose_image(path):
                take_in(self._data, path, watched=(entry, current))
                return
        except ScanError as error:  # for example, it is too large to copy
            job = Job(name=one_line(path.name), error=str(error))
            with self._data.adding(job, partial(add, journal, (entry, current))):
                return
        journal.set_watched(entry, current)

    def _take_loose_image(self, path: Path) -> bool:
        """Group a single DICOM file by study, like an image from a scanner.

        Returns False if the path is not such a file.
        """
        members = list_members(path) if path.is_file() else []
        if [member.name for member in members] != [path.name]:
            return False
        member = members[0]
        try:
            with damage_named(member), member.open() as file:
                header = (
                    read_dataset(file, member, pixels=False)
                    if looks_like_dicom(file, member)
                    else None
                )
                if header is None or not (
                    text(header, "StudyInstanceUID") or text(header, "SeriesInstanceUID")
                ):
                    return False
        except DamagedScanError:
            return False
        if not is_our_own(header):
            self._studies.receive(header, path.read_bytes())
        return True


def _is_ignored(path: Path) -> bool:
    name = path.name.lower()
    if is_litter(path.name) or name.endswith(UNFINISHED_SUFFIXES):
        return True
    is_data_file = export_root(path) != path  # it is taken with its header
    return path.is_file() and (name in INDEX_FILES or is_data_file or _is_part_of_a_result(path))


def _is_part_of_a_result(file: Path) -> bool:
    """Return whether the file is one of our own outputs.

    Results can reach the watched folder through a link, a copy or `-o`. A scan may have the same
    name as a mask, but it then has no report beside it.
    """
    if file.name == CONTACT_SHEET:
        return is_contact_sheet(file)
    if file.name in (files.ERROR, batch.SUMMARY, SUPERSEDED):
        return is_ours(file, batch.is_summary if file.name == batch.SUMMARY else is_delivered_file)
    names = files.file_names(file.parent) if format_of(file.name) else files.FILES
    return file.name in names and (
        files.holds_result(file.parent) or is_ours(file, is_delivered_file)
    )
