"""Reading scans: a DICOM export or a volume file becomes a `Volume`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from pandfog.errors import NotAScanError, UnreadableError, UnsuitableScanError
from pandfog.image.volume import Volume
from pandfog.scans.archives import Member
from pandfog.scans.members import export_root, fingerprint, list_members
from pandfog.scans.volume_files import format_of
from pandfog.scans.volumes import read_volume_file


def require_exists(path: str | PathLike[str]) -> Path:
    """Expand `~` in a path, and raise `NotAScanError` if nothing is there."""
    expanded = os.path.expanduser(path)  # noqa: PTH111 - pathlib reads "" as "."
    if not os.path.exists(expanded):  # noqa: PTH110
        raise NotAScanError(f"'{path}' does not exist", "Check the path.")
    return Path(expanded)


def read_scan(path: str | PathLike[str], *, series: str | int | None = None) -> Volume:
    """Open a volume file, or the best CT series of a DICOM export.

    Headers are read now and pixels when they are needed, so the files must stay in place.

    Args:
        path: a DICOM folder, archive, DICOMDIR or file; or a NIfTI, NRRD or MetaImage file, which
            may also be the only scan in a folder or an archive.
        series: the number or UID of the DICOM series to use. The default is the one that covers
            the most lung.

    Returns:
        The scan, with its geometry and what its headers say about it.

    Raises:
        NotAScanError: if the path is missing, or holds no scan.
        DamagedScanError: if a file is cut short or corrupt, or slices are missing.
        UnsuitableScanError: if the images are not one study's CT with known geometry.
        NoSuchSeriesError: if `series` is not in the export.
        ScanTooLargeError: if the input is past a limit on its size.
        UnreadableError: if the system keeps a file from being read.
    """
    path = require_exists(path)
    with readable(path):
        volume = _read(export_root(path), None if series is None else str(series))
        volume.source = volume.source.model_copy(update={"fingerprint": fingerprint(path)})
    return volume


@contextmanager
def readable(path: Path) -> Iterator[None]:
    """Turn the system's refusal to read an input into an `UnreadableError`."""
    try:
        yield
    except OSError as error:
        raise UnreadableError(
            f"{error.filename or path} can't be read ({error.strerror})",
            "Check its permissions, and the disk.",
        ) from error


def _read(path: Path, series: str | None) -> Volume:
    members, index = list[Member](), 0
    if not (path.is_file() and format_of(path.name)):
        from pandfog.scans.dicom import read_dicom

        members = list_members(path)
        volumes = [number for number, member in enumerate(members) if format_of(member.name)]
        try:
            return read_dicom(path, members, series)
        except NotAScanError:
            if len(volumes) != 1:
                raise
        (index,) = volumes
    if series is not None:
        raise UnsuitableScanError(
            f"{path} is not DICOM, and has no series to pick from", "Ask for no series."
        )
    return read_volume_file(path, members, index)
