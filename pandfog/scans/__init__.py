"""Reading scans: a DICOM export or a NIfTI file becomes a `Volume`."""

import os
from os import PathLike
from pathlib import Path

from pandfog.errors import NotAScanError, UnreadableError, UnsuitableScanError
from pandfog.image.volume import Volume
from pandfog.scans.members import fingerprint
from pandfog.scans.nifti import is_nifti, read_nifti


def require_exists(path: str | PathLike[str]) -> Path:
    """Expand `~` in a path, and raise `NotAScanError` if nothing is there."""
    expanded = os.path.expanduser(path)  # noqa: PTH111 - pathlib reads "" as "."
    if not os.path.exists(expanded):  # noqa: PTH110
        raise NotAScanError(f"'{path}' does not exist", "Check the path.")
    return Path(expanded)


def read_scan(path: str | PathLike[str], *, series: str | int | None = None) -> Volume:
    """Open a NIfTI file, or the best CT series of a DICOM export.

    Headers are read now and pixels when they are needed, so the files must stay in place.

    Args:
        path: a NIfTI file, or a DICOM folder, zip, DICOMDIR or file.
        series: the number or UID of the DICOM series to use. The default is the one that covers
            the most lung.

    Returns:
        The scan, with its geometry and what its headers say about it.

    Raises:
        NotAScanError: if the path is missing, or holds no DICOM or NIfTI.
        DamagedScanError: if a file is cut short or corrupt, or slices are missing.
        UnsuitableScanError: if the images are not one study's CT with known geometry.
        NoSuchSeriesError: if `series` is not in the export.
        ScanTooLargeError: if the input is past a limit on its size.
        UnreadableError: if the system keeps a file from being read.
    """
    path = require_exists(path)
    try:
        if path.is_file() and is_nifti(path):
            if series is not None:
                raise UnsuitableScanError(
                    f"{path} is NIfTI, and has no series to pick from", "Leave --series out."
                )
            volume = read_nifti(path)
        else:
            from pandfog.scans.dicom import read_dicom

            volume = read_dicom(path, None if series is None else str(series))
        volume.source = volume.source.model_copy(update={"fingerprint": fingerprint(path)})
        return volume
    except OSError as error:
        raise UnreadableError(
            f"{error.filename or path} can't be read ({error.strerror})",
            "Check its permissions, and the disk.",
        ) from error
