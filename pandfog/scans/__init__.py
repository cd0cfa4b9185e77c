"""Files in: a DICOM export or a NIfTI file becomes a `Volume`."""

import os
from os import PathLike
from pathlib import Path

from pandfog.errors import NotAScanError, UnreadableError, UnsuitableScanError
from pandfog.image.volume import Volume
from pandfog.scans.members import fingerprint
from pandfog.scans.nifti import is_nifti, read_nifti


def require_exists(path: str | PathLike[str]) -> Path:
    if not os.path.exists(expanded := os.path.expanduser(path)):  # noqa: PTH110, PTH111 - pathlib reads "" as "."
        raise NotAScanError(f"'{path}' does not exist", "Check the path.")
    return Path(expanded)


def read_scan(path: str | PathLike[str], *, series: str | int | None = None) -> Volume:
    """Open a NIfTI file, or the best CT series in a DICOM folder, zip, DICOMDIR or file.

    Headers are read now, and pixels when they are needed. `series` picks a series by its number or UID.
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
