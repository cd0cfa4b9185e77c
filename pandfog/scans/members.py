"""The files of an export: a folder, an archive, a DICOMDIR's file set or a single file."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import filterfalse, islice
from pathlib import Path

from pandfog.errors import DamagedScanError, NotAScanError, ScanError, ScanTooLargeError
from pandfog.scans.archives import (
    FIX,
    MAX_FILES,
    Member,
    is_litter,
    is_tar,
    tar_members,
    too_many_files,
    zip_members,
)
from pandfog.scans.volume_files import format_of, read_layout

MAX_DEPTH = 32
HEADER_OF_DATA = {".img": (".hdr",), ".raw": (".mhd", ".nhdr"), ".zraw": (".mhd",)}


def export_root(path: Path) -> Path:
    """Return the path that stands for a whole scan.

    That is the folder of a DICOMDIR, whose own index is often stale, or the header of a data file.
    """
    if not path.is_file():
        return path
    data = path.with_suffix("") if path.suffix == ".gz" else path
    headers = map(data.with_suffix, HEADER_OF_DATA.get(data.suffix, ()))
    return (
        path.parent
        if path.name.upper() == "DICOMDIR"
        else next(filter(Path.is_file, headers), path)
    )


def list_members(path: Path) -> list[Member]:
    """List an export's files in order, and refuse an export that is past the limits."""
    path = export_root(path)
    if path.is_dir():
        return _folder_members(path)
    if not path.is_file():
        raise NotAScanError(
            f"{path} is neither a file nor a folder",
            "Give a DICOM folder, archive or file, or a volume file.",
        )
    if format_of(path.name):
        return [file_member(file, str(file.relative_to(path.parent))) for file in with_data(path)]
    with path.open("rb") as file:
        zipped = file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")
    if zipped:
        return zip_members(path)
    return tar_members(path) if is_tar(path) else [file_member(path, path.name)]


def with_data(path: Path) -> list[Path]:
    """Return a file, and the data file that it names if it is a header and that file is near it."""
    if format_of(path.name):
        with suppress(ScanError), path.open("rb") as file:
            if name := read_layout(file, path.name).data_file:
                data = path.parent / name
                is_near = data.resolve().is_relative_to(path.parent.resolve())
                if is_near and not Path(name).is_absolute() and data.is_file():
                    return [path, data]
    return [path]


def no_data_file(header: str, data_file: str) -> DamagedScanError:
    return DamagedScanError(
        f"{header} names the data file {data_file}, which is missing, or lies outside the scan's "
        "own folder or archive",
        "Put the two files together, and let the header name the other without a path.",
    )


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
    files = with_data(root) if root.is_file() else []
    if root.is_dir():
        files = sorted(islice(filterfalse(ignored, walk(root)), MAX_FILES))
    digest = hashlib.sha256(
        repr([(s.st_size, s.st_mtime_ns) for s in map(Path.stat, files)]).encode()
    )
    for file in files[len(files) // 2 :][:1]:
        with file.open("rb") as opened:
            digest.update(opened.read(2**16))
    return digest.hexdigest()


def _folder_members(folder: Path) -> list[Member]:
    files = list(islice(walk(folder), MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise too_many_files(folder)
    return [file_member(file, str(file.relative_to(folder))) for file in sorted(files)]


def file_member(path: Path, name: str) -> Member:
    absolute = path.absolute()
    return Member(name, path.stat().st_size, lambda: absolute.open("rb"), is_on_disk=True)
