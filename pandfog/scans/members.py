"""The files of an export: a folder, a zip, a DICOMDIR's file set or a single file.

Nothing is unpacked to disk.
"""

import hashlib
import io
import os
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse, islice
from pathlib import Path, PurePosixPath
from typing import IO, Any

from pandfog.errors import DamagedScanError, NotAScanError, ScanTooLargeError

MAX_FILES = 50_000
MAX_UNZIPPED_BYTES = 16 * 2**30
MAX_ZIP_RATIO = 200
INDEX_BYTES_PER_FILE = 400
MAX_DEPTH = 32
SPOOL_BYTES = 128 * 2**20
"""Data that unpacks to more than this goes to an unnamed temporary file."""
SYSTEM_FOLDERS = ("__MACOSX", "$RECYCLE.BIN", "System Volume Information", "lost+found")
FIX = "Export only the chest study."


@dataclass(frozen=True)
class Member:
    """One file of an export, whether on disk or in a zip."""

    name: str
    size: int
    open: Callable[[], IO[bytes]]


def export_root(path: Path) -> Path:
    """Return the folder of a DICOMDIR, whose own index is often stale, and any other path as is."""
    return path.parent if path.name.upper() == "DICOMDIR" and path.is_file() else path


def list_members(path: Path) -> list[Member]:
    """List an export's files in order, and refuse an export that is past the limits."""
    path = export_root(path)
    if path.is_dir():
        return _folder_members(path)
    if not path.is_file():
        raise NotAScanError(
            f"{path} is neither a file nor a folder",
            "Give a DICOM folder, zip or file, or a NIfTI file.",
        )
    with path.open("rb") as file:
        zipped = file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")
    return _zip_members(path) if zipped else [file_member(path, path.name)]


def walk(folder: Path) -> Iterator[Path]:
    """Yield the regular files under a folder, following links and visiting each folder once.

    Hidden files are skipped: they belong to the system, or are still being copied.
    """
    seen, pending = set(), [(folder, 0)]
    while pending:
        current, depth = pending.pop()
        real = current.resolve()
        if real in seen:
            continue
        seen.add(real)
        if depth > MAX_DEPTH or len(seen) > MAX_FILES:
            raise ScanTooLargeError(
                f"{folder} has folders over {MAX_DEPTH} deep, or over {MAX_FILES:,} of them", FIX
            )
        with os.scandir(current) as entries:
            for entry in entries:
                if is_litter(entry.name):
                    continue
                if entry.is_dir():
                    pending.append((Path(entry), depth + 1))
                elif entry.is_file():
                    yield Path(entry)


def fingerprint(path: Path, ignored: Callable[[Path], bool] = lambda file: False) -> str:
    """Hash a scan's file sizes, times and one file's first bytes.

    The hash changes when a file of the scan does, and reveals nothing about it.
    """
    root = export_root(path)
    files = [root] if root.is_file() else []
    if root.is_dir():
        files = sorted(islice(filterfalse(ignored, walk(root)), MAX_FILES))
    digest = hashlib.sha256(
        repr([(s.st_size, s.st_mtime_ns) for s in map(Path.stat, files)]).encode()
    )
    for file in files[len(files) // 2 :][:1]:
        with file.open("rb") as opened:
            digest.update(opened.read(2**16))
    return digest.hexdigest()


def is_litter(name: str) -> bool:
    """Whether a file or folder is hidden or belongs to the operating system."""
    return name.startswith(".") or name in SYSTEM_FOLDERS


def _folder_members(folder: Path) -> list[Member]:
    files = list(islice(walk(folder), MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise _too_many_files(folder)
    return [file_member(file, str(file.relative_to(folder))) for file in sorted(files)]


def file_member(path: Path, name: str) -> Member:
    absolute = path.absolute()
    return Member(name, path.stat().st_size, lambda: absolute.open("rb"))


class _ZipReader(io.BufferedReader):
    """A zip's file, which refuses an index too long for `MAX_FILES` before `ZipFile` parses it."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path))
        self._path, self.index_is_read = path, False

    def read(self, size: int | None = -1) -> bytes:
        if not self.index_is_read and (size or 0) > max(2**17, INDEX_BYTES_PER_FILE * MAX_FILES):
            raise _too_many_files(self._path)
        return super().read(size)

    def __del__(self) -> None:
        self.close()  # `ZipFile` closes only a file that it has opened itself


def _too_many_files(path: Path) -> ScanTooLargeError:
    return ScanTooLargeError(f"{path} holds more than {MAX_FILES:,} files", FIX)


def _open_zipped(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> IO[bytes]:
    member: Any = archive.open(info)
    # Headers are read a few bytes at a time, which is slow in a zip without a buffer.
    return io.BufferedReader(member)


def _zip_members(path: Path) -> list[Member]:
    """List a zip's files, and refuse a zip that is damaged, encrypted or too large."""
    try:
        file = _ZipReader(path)
        archive = zipfile.ZipFile(file)
    except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        raise DamagedScanError(
            f"{path} is a zip that is cut short or damaged", "Copy or export it again."
        ) from error
    file.index_is_read = True
    if len(archive.infolist()) > MAX_FILES:
        raise _too_many_files(path)
    infos = sorted(archive.infolist(), key=lambda info: info.filename)
    limit_bytes = min(MAX_UNZIPPED_BYTES, 2**26 + MAX_ZIP_RATIO * path.stat().st_size)
    if sum(info.file_size for info in infos) > limit_bytes:
        raise ScanTooLargeError(
            f"{path} unzips to over {MAX_UNZIPPED_BYTES >> 30} GiB, "
            f"or over {MAX_ZIP_RATIO} times its size",
            FIX,
        )
    if any(info.flag_bits & 1 for info in infos):
        raise NotAScanError(f"{path} is protected by a password", "Unzip it, and give the folder.")
    return [
        Member(info.filename, info.file_size, partial(_open_zipped, archive, info))
        for info in infos
        if not info.is_dir()
        and not any(p != ".." and is_litter(p) for p in PurePosixPath(info.filename).parts)
    ]
