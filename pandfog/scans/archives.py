"""The files in a zip or a tar archive, and the limits on them. Nothing is unpacked under a name."""

import io
import lzma
import shutil
import tarfile
import warnings
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from tempfile import SpooledTemporaryFile
from typing import IO, Any
from weakref import finalize

from pandfog.errors import DamagedScanError, NotAScanError, ScanTooLargeError, one_line
from pandfog.scans.volume_files.voxels import SPOOL_BYTES

MAX_FILES = 50_000
MAX_UNZIPPED_BYTES = 16 * 2**30
MAX_ZIP_RATIO = 200
INDEX_BYTES_PER_FILE = 400
TAR_HEADER_BYTES = 2**16
TAR_HEADER_TYPES = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, b"x", b"X", b"g")
TAR_DAMAGE = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError)
SYSTEM_FOLDERS = ("__MACOSX", "$RECYCLE.BIN", "System Volume Information", "lost+found")
FIX = "Export only the chest study."


@dataclass(frozen=True)
class Member:
    """One file of an export, whether on disk or in an archive."""

    name: str
    size: int
    open: Callable[[], IO[bytes]]
    is_on_disk: bool = False


def is_litter(name: str) -> bool:
    """Whether a file or folder is hidden or belongs to the operating system."""
    return name.startswith(".") or name in SYSTEM_FOLDERS


def is_tar(path: Path) -> bool:
    """Whether a file begins as a tar archive does, compressed or not."""
    with suppress(*TAR_DAMAGE), tarfile.open(path, tarinfo=_TarEntry) as archive:
        return archive.next() is not None
    return False


class _TarEntry(tarfile.TarInfo):
    """Refuses a huge extended header, which `tarfile` would read into memory."""

    def __setattr__(self, name: str, value: object) -> None:
        # A header's size is parsed before its type, and both before what follows is read.
        if name == "type" and value in TAR_HEADER_TYPES and self.size > TAR_HEADER_BYTES:
            raise tarfile.ReadError("an extended header is too long")
        super().__setattr__(name, value)


class _ZipReader(io.BufferedReader):
    """A zip's file, which refuses an index too long for `MAX_FILES` before `ZipFile` parses it."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path))
        self._path, self.index_is_read = path, False

    def read(self, size: int | None = -1) -> bytes:
        if not self.index_is_read and (size or 0) > max(2**17, INDEX_BYTES_PER_FILE * MAX_FILES):
            raise too_many_files(self._path)
        return super().read(size)

    def __del__(self) -> None:
        self.close()  # `ZipFile` closes only a file that it has opened itself


def too_many_files(path: Path) -> ScanTooLargeError:
    return ScanTooLargeError(f"{path} holds more than {MAX_FILES:,} files", FIX)


def _open_zipped(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> IO[bytes]:
    member: Any = archive.open(info)
    # Headers are read a few bytes at a time, which is slow in a zip without a buffer.
    return io.BufferedReader(member)


def zip_members(path: Path) -> list[Member]:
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
        raise too_many_files(path)
    _require_within_limit(path, sum(info.file_size for info in archive.infolist()))
    if any(info.flag_bits & 1 for info in archive.infolist()):
        raise NotAScanError(f"{path} is protected by a password", "Unzip it, and give the folder.")
    return _members_of(archive)


def tar_members(path: Path) -> list[Member]:
    """List a tar archive's regular files. Links are left out.

    A compressed tar can only be read in order, so it is copied into an uncompressed zip.
    """
    spool = SpooledTemporaryFile(SPOOL_BYTES)  # noqa: SIM115 - lives as long as the members
    try:
        with tarfile.open(path, tarinfo=_TarEntry) as archive, zipfile.ZipFile(spool, "w") as copy:
            for number, entry in enumerate(archive):
                if number >= MAX_FILES:
                    raise too_many_files(path)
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
