"""`key_slices.zip`: a report's pictures, kept so that `compare` can show them without the scan."""

import base64
import re
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pandfog.results.folder import KEY_SLICES, PAGE

FORMAT = b"pandfog-key-slices 1"
"""The zip's comment, which ends with the format's version."""
EMBEDDED_JPEG = re.compile(rb'src="data:image/jpeg;base64,([A-Za-z0-9+/=]+)"')


def write_key_slices(path: Path, jpegs: Sequence[bytes]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = FORMAT
        for number, jpeg in enumerate(jpegs, 1):
            archive.writestr(zipfile.ZipInfo(f"{number}.jpg"), jpeg)


def is_key_slices(path: Path) -> bool:
    """Whether this is an undamaged zip in the format that `write_key_slices` writes."""
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.comment == FORMAT and archive.testzip() is None
    return False


def read_key_slices(folder: Path) -> list[bytes]:
    """A result's pictures as JPEG, in the order of its page. Empty if they have been removed."""
    if is_key_slices(folder / KEY_SLICES):
        with zipfile.ZipFile(folder / KEY_SLICES) as archive:
            return [archive.read(member) for member in archive.infolist()]
    with suppress(FileNotFoundError):  # release 0.1.0 kept them only in the page
        return list(map(base64.b64decode, EMBEDDED_JPEG.findall((folder / PAGE).read_bytes())))
    return []
