"""Formats that hold a whole volume in one file, or in a header and its data file."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import IO, Any
from zipfile import BadZipFile

from isal import isal_zlib
from nibabel.spatialimages import HeaderDataError

from pandfog.errors import DamagedScanError
from pandfog.scans.volume_files.layout import Layout

FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".nii.gz", ".nii", ".hdr.gz", ".hdr"), "NIfTI"),
    **dict.fromkeys((".nrrd", ".nhdr"), "NRRD"),
    **dict.fromkeys((".mha", ".mhd"), "MetaImage"),
}
SUFFIXES = tuple(FORMAT_OF_SUFFIX)
DAMAGE: tuple[Any, ...] = (
    *(HeaderDataError, OSError, EOFError, ValueError, KeyError, IndexError, StopIteration),
    *(zlib.error, isal_zlib.error, BadZipFile),
)


def format_of(name: str) -> str | None:
    """The format that a file's name calls for, if it is that of a volume file."""
    return next((f for end, f in FORMAT_OF_SUFFIX.items() if name.lower().endswith(end)), None)


def read_layout(file: IO[bytes], name: str) -> Layout:
    """Read the header of a file whose name has one of `SUFFIXES`."""
    reader = import_module(f"{__name__}.{str(format_of(name)).lower()}")
    with volume_damage_named(name):
        layout: Layout = reader.read_layout(file, name)
    return layout


@contextmanager
def volume_damage_named(name: str) -> Iterator[None]:
    """Turn the errors of reading a broken file into a `DamagedScanError` that names it."""
    try:
        yield
    except DAMAGE as error:
        if getattr(error, "errno", None):
            raise
        detail = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
        raise DamagedScanError(
            f"{name} is cut short, damaged or not {format_of(name)} ({detail})",
            "Copy or export the file again.",
        ) from error
