"""Streams a request's body to temporary files.

The files are always removed afterwards, except for those that the caller has moved away.
"""

import binascii
import re
import zipfile
from base64 import b64decode
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from email.message import Message
from pathlib import Path
from secrets import token_hex
from typing import Annotated, BinaryIO

from anyio import TemporaryDirectory
from fastapi import HTTPException, Query, Request
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from starlette.concurrency import run_in_threadpool

from pandfog.errors import NotAScanError, ScanError, ScanTooLargeError, one_line
from pandfog.scans.archives import FIX, MAX_FILES, is_litter, is_tar
from pandfog_edge.web.context import Context

ROOM_EVERY_BYTES = 2**26
NAME_LENGTH = 200
FOLDER_PREFIX = "pandfog-upload-"
BINARY = {"type": "string", "format": "binary"}
Base64 = Annotated[
    bool, Query(description="The body is the file in base64, for clients that send only text")
]


@dataclass(frozen=True)
class Part:
    """One uploaded file."""

    path: Path
    name: str
    """The file name that the sender gave, which may be empty."""


@dataclass(frozen=True)
class Upload:
    """The files of one request, and a name for the scan that they hold."""

    parts: list[Part]
    name: str

    def as_scan(self) -> Path:
        """Return one file that `read_scan` can open: the only part, or a zip of all the parts."""
        parts = [part for part in self.parts if not is_litter(part.name.rpartition("/")[2])]
        # A form's other fields have no file name, so named parts are preferred.
        parts = [part for part in parts if part.name] or parts
        if not parts:
            raise NotAScanError(
                "The upload holds no file", "Send a DICOM folder, zip or file, or a NIfTI file."
            )
        if len(parts) == 1:
            return parts[0].path.rename(parts[0].path.with_name(f"input{_suffix(parts[0].path)}"))
        path = parts[0].path.with_name("input.zip")
        names = [part.name.rpartition("/")[2] for part in parts]
        keep_names = all(names) and len(set(names)) == len(names)  # a header names its data file
        with zipfile.ZipFile(path, "w") as archive:
            for part, name in zip(parts, names, strict=True):
                archive.write(part.path, name if keep_names else f"{part.path.name} {name}".strip())
                part.path.unlink()
        return path

    @contextmanager
    def named_in_errors(self, path: Path) -> Iterator[None]:
        """Replace the temporary path with the upload's name in any `ScanError` from the block."""
        try:
            yield
        except ScanError as error:
            raise type(error)(error.cause.replace(str(path), self.name), error.fix) from error


@asynccontextmanager
async def received(
    request: Request, context: Context, limit_bytes: float, *, base64: bool = False
) -> AsyncIterator[Upload]:
    """Stream the body to disk, and yield it as an `Upload`.

    The body is either one file, or multipart with a file in each part. Raises `ScanTooLargeError`
    beyond `limit_bytes`, and `HTTPException` if the body is malformed or incomplete.
    """
    declared = request.headers.get("content-length", "")
    size = int(declared) if declared.isdecimal() else 0
    _require_within(size, limit_bytes)
    context.data.require_room(size)
    kind = _header("content-type", request.headers.get("content-type", ""))
    async with TemporaryDirectory(prefix=FOLDER_PREFIX, dir=str(context.uploads)) as folder:
        sink, size = _Sink(Path(folder)), 0
        try:
            write = (
                sink.multipart(kind.get_boundary())
                if kind.get_content_maintype() == "multipart"
                else sink.whole(base64)
            )
            async for chunk in request.stream():
                size += len(chunk)
                _require_within(size, limit_bytes)
                if size % ROOM_EVERY_BYTES < len(chunk):
                    context.data.require_room()
                await run_in_threadpool(write, chunk)
        except (FormParserError, binascii.Error) as error:
            raise HTTPException(400, f"The body is malformed ({error}).") from error
        finally:
            sink.close()
        if not sink.complete:
            raise HTTPException(400, "The upload was cut off before its end. Send it again.")
        own = _file_name(request.headers.get("content-disposition", ""))
        name = own or next(
            (part.name.partition("/")[0] for part in sink.parts if part.name),
            f"upload-{token_hex(3)}",
        )
        yield Upload(sink.parts, name)


class _Sink:
    """Writes the chunks of a request body to one file per part."""

    def __init__(self, folder: Path) -> None:
        self.parts: list[Part] = []
        self.complete, self._folder = False, folder
        self._file: BinaryIO | None = None

    def whole(self, base64: bool) -> Callable[[bytes], object]:
        """Return a function that writes the chunks of a body that is a single file."""
        self.complete, file, left = True, self._open(""), b""

        def decode(chunk: bytes) -> None:
            nonlocal left
            text = left + b"".join(chunk.split())
            text, left = text[: len(text) // 4 * 4], text[len(text) // 4 * 4 :]
            self.complete = not left
            file.write(b64decode(text, validate=True))

        return decode if base64 else file.write

    def multipart(self, boundary: str | None) -> Callable[[bytes], object]:
        """Return a function that parses and writes the chunks of a multipart body."""
        if not boundary:
            raise HTTPException(400, "The multipart body's content type names no boundary.")
        headers = bytearray()

        def begin() -> None:
            lines = (line.partition(":") for line in headers.decode(errors="replace").split("\n"))
            found = (value for name, _, value in lines if name.lower() == "content-disposition")
            self._open(_file_name(next(found, "")))
            headers.clear()

        def write(data: bytes, start: int, end: int) -> None:
            assert self._file
            self._file.write(data[start:end])

        def header_value(data: bytes, start: int, end: int) -> None:
            headers.extend(b":" * (b":" not in headers.rpartition(b"\n")[2]) + data[start:end])

        return MultipartParser(
            boundary.encode(errors="replace"),
            {
                "on_header_field": lambda data, start, end: headers.extend(data[start:end]),
                "on_header_value": header_value,
                "on_header_end": lambda: headers.extend(b"\n"),
                "on_headers_finished": begin,
                "on_part_data": write,
                "on_end": lambda: setattr(self, "complete", True),
            },
        ).write

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _open(self, name: str) -> BinaryIO:
        self.close()
        if len(self.parts) == MAX_FILES:
            raise ScanTooLargeError(f"The upload holds more than {MAX_FILES:,} files", FIX)
        self.parts.append(Part(self._folder / f"{len(self.parts):05}", name))
        self._file = self.parts[-1].path.open("wb")
        return self._file


def _require_within(size: int, limit_bytes: float) -> None:
    if size > limit_bytes:
        raise ScanTooLargeError(f"The upload is past the limit of {limit_bytes / 1e6:,.0f} MB", FIX)


def _header(name: str, value: str) -> Message:
    """Wrap a header in an email message, which can parse its parameters."""
    message = Message()
    message[name] = one_line(value)
    return message


def _file_name(disposition: str) -> str:
    """Return the file name in a Content-Disposition header, or an empty string."""
    name = _header("content-disposition", disposition).get_filename("")
    return one_line(name).replace("\\", "/")[-NAME_LENGTH:]


def _suffix(path: Path) -> str:
    """Return the suffix that the content of a volume file calls for, or an empty string.

    Volume files are recognised by their suffix, and an upload may have no name.
    """
    with path.open("rb") as file:
        head = file.read(348)
    if head[:2] == b"\x1f\x8b":
        return "" if is_tar(path) else ".nii.gz"
    signs = {
        ".nii": head[344:] == b"n+1\0" or head[4:8] == b"n+2\0",
        ".hdr": head[344:] == b"ni1\0",
        ".nrrd": head.startswith(b"NRRD000"),
        ".mha": re.search(rb"(?m)^NDims *=", head),
    }
    return next((suffix for suffix, found in signs.items() if found), "")
