"""A result folder is written whole or not at all."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from pandfog.errors import OutputError
from pandfog.files import flush

LUNGS, LESIONS, PAGE, REPORT = "lungs.nii.gz", "lesions.nii.gz", "report.html", "report.json"
SEGMENTATION, MEASUREMENTS, SUMMARY, ERROR = "seg.dcm", "sr.dcm", "summary.dcm", "error.json"
DICOM_FILES = (SEGMENTATION, MEASUREMENTS, SUMMARY)
FILES = (LUNGS, LESIONS, PAGE, *DICOM_FILES, ERROR, REPORT)
NAME_LENGTH = 60
WINDOWS_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)", re.IGNORECASE)


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A place to write files, which move into `folder` together if the block ends well.

    They replace an earlier result. `report.json` goes first and comes last, so a folder that has it is whole.
    """
    with scratch_in(folder) as stage:
        yield stage
        written = sorted(stage.iterdir(), key=lambda file: file.name == REPORT)
        for file in written:
            flush(file)
        for name in reversed(FILES) if written else ():
            (folder / name).unlink(missing_ok=True)
        for file in written:
            file.replace(folder / file.name)
        flush(folder)


def copy_result(source: Path, folder: Path) -> None:
    with staging(folder) as stage:
        for name in FILES:
            if (source / name).exists():
                shutil.copyfile(source / name, stage / name)


def folder_name(scan_name: str) -> str:
    """A name that is safe on any file system, in a shell and in a spreadsheet."""
    stem = re.sub(r"(\.(nii|gz|zip|dcm))+$", "", scan_name, flags=re.IGNORECASE)
    safe = re.sub(r"[^\w-]+", "_", stem).encode()[:NAME_LENGTH].decode(errors="ignore").strip("_-") or "scan"
    return f"{safe}_" if WINDOWS_DEVICES.fullmatch(safe) else safe


def require_writable(folder: Path) -> None:
    """Find out before the work, not after."""
    with scratch_in(folder) as stage:
        (stage / "probe").write_bytes(b"probe")


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """A hidden folder inside `folder`. Folders made for it are removed again if they stay empty."""
    made: list[Path] = []
    try:
        made = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".partial-", dir=folder) as name:
            yield Path(name)
    except OSError as error:
        cause = "a file has that name" if isinstance(error, FileExistsError) else error.strerror or error
        raise OutputError(
            f"Can't write to {folder} ({cause})", "Choose a folder that you may write to, on a disk with room."
        ) from error
    finally:
        with suppress(OSError):
            for path in made:
                path.rmdir()
