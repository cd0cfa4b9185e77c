"""The files of an export: a folder, an archive, a DICOMDIR's file set or a single file.

Nothing is unpacked under a name.
"""

import hashlib
import io
import lzma
import os
import shutil
import tarfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse, islice
from pathlib import Path, PurePosixPath
from tempfile import SpooledTemporaryFile
from typing import IO, Any
from weakref import finalize

from pandfog.errors import DamagedScanError, NotAScanError, ScanError, ScanTooLargeError, one_line
from pandfog.scans.volume_files import format_of, read_layout
from pandfog.scans.volume_files.voxels import SPOOL_BYTES

MAX_FILES = 50_000
MAX_UNZIPPED_BYTES = 16 * 2**30
MAX_ZIP_RATIO = 200
INDEX_BYTES_PER_FILE = 400
MAX_DEPTH = 32
HEADER_OF_DATA = {".img": (".hdr",), ".raw": (".mhd", ".nhdr"), ".zraw": (".mhd",)}
SYSTEM_FOLDERS = ("__MACOSX", "$RECYCLE.BIN", "System Volume Information", "lost+found")
TAR_DAMAGE = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError)
FIX = "Export only the chest study."


@dataclass(frozen=True)
class Member:
    """One file of an export, whether on disk or in an archive."""

    name: str
    size: int
    open: Callable[[], IO[bytes]]
    is_on_disk: bool = False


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
        return _zip_members(path)
    return _tar_members(path) if is_tar(path) else [file_member(path, path.name)]


def is_tar(path: Path) -> bool:
    """Whether a file begins as a tar archive does, compressed or not."""
    with suppress(*TAR_DAMAGE), tarfile.open(path) as archive:
        return archive.next() is not None
    return False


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
    return Member(name, path.stat().st_size, lambda: absolute.open("rb"), is_on_disk=True)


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
    _require_within_limit(path, sum(info.file_size for info in archive.infolist()))
    if any(info.flag_bits & 1 for info in archive.infolist()):
        raise NotAScanError(f"{path} is protected by a password", "Unzip it, and give the folder.")
    return _members_of(archive)


def _tar_members(path: Path) -> list[Member]:
    """List a tar archive's regular files. Links are left out.

    A compressed tar can only be read in order, so it is copied into an uncompressed zip.
    """
    spool = SpooledTemporaryFile(SPOOL_BYTES)  # noqa: SIM115 - lives as long as the members
    try:
        with tarfile.open(path) as archive, zipfile.ZipFile(spool, "w") as copy:
            for number, entry in enumerate(archive):
                if number >= MAX_FILES:
                    raise _too_many_files(path)
                _require_within_limit(path, max(entry.offset_data, spool.tell()) + entry.size)
                if entry.isfile() and (source := archive.extractfile(entry)):
                    name = one_line(entry.name)
                    with warnings.catch_warnings(action="ignore"):  # of a repeated name
                        target = copy.open(name, "w", force_zip64=True)
                    with target:
                        shutil.copyfileobj(source, target, 2**20)
            # tarfile takes a damaged header for the end. Reading on also checks gzip's checksum.
            archive.fileobj.seek(archive.offset)
            if set(archive.fileobj.read(2**20)) != {0}:
                raise EOFError
    except BaseException as error:
        spool.close()
        if isinstance(error, (*TAR_DAMAGE, OSError)) and not getattr(error, "errno", None):
            raise DamagedScanError(
                f"{path} is a tar archive that is cut short or damaged", "Copy or export it again."
            ) from error
        raise
    finalize(copied := zipfile.ZipFile(spool), spool.close)
    return _members_of(copied)


def _require_within_limit(path: Path, unpacked_bytes: int) -> None:
    if unpacked_bytes > min(MAX_UNZIPPED_BYTES, 2**26 + MAX_ZIP_RATIO * path.stat().st_size):
        raise ScanTooLargeError(
            f"{path} unzips to over {MAX_UNZIPPED_BYTES >> 30} GiB, "
            f"or over {MAX_ZIP_RATIO} times its size",
            FIX,
        )


def _members_of(archive: zipfile.ZipFile) -> list[Member]:
    infos = sorted(archive.infolist(), key=lambda info: info.filename)
    return [
        Member(info.filename, info.file_size, partial(_open_zipped, archive, info))
        for info in infos
        if not info.is_dir()
        and not any(p != ".." and is_litter(p) for p in PurePosixPath(info.filename).parts)
    ]
