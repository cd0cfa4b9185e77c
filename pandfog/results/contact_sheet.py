"""One page with two small pictures of every result in a batch, the doubtful ones first."""

import hashlib
import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image

from pandfog.results.batch import Outcome
from pandfog.results.html import render
from pandfog.results.key_slices import read_key_slices
from pandfog.storage.ownership import write_output

CONTACT_SHEET = "contact_sheet.html"
THUMBNAIL = (240, 240)


def write_contact_sheet(out: Path, outcomes: Sequence[Outcome]) -> None:
    ranked = sorted((outcome for outcome in outcomes if not outcome.duplicate_of), key=_rank)
    entries = [
        (outcome, _thumbnails(outcome.folder) if outcome.report else []) for outcome in ranked
    ]
    page = render("contact_sheet.html", entries=entries).encode()
    write_output(out / CONTACT_SHEET, page + _seal(page), is_contact_sheet)


def is_contact_sheet(path: Path) -> bool:
    """Whether a file is a contact sheet that nobody has edited."""
    content, length = path.read_bytes(), len(_seal(b""))
    return content[-length:] == _seal(content[:-length])


def _seal(page: bytes) -> bytes:
    return f"\n<!-- {hashlib.sha256(page).hexdigest()} -->\n".encode()


def _rank(outcome: Outcome) -> int:
    """Doubts come first, then results without a grade, refusals, warnings and the rest."""
    report = outcome.report
    if not report:
        return 2
    return 0 if report.doubts else 1 if report.severity.withheld else 3 if report.warnings else 4


def _thumbnails(folder: Path) -> list[bytes]:
    """Shrink a result's first picture, which is the coronal view, and one from its middle."""
    pictures, small = read_key_slices(folder), []
    for index in sorted({0, (len(pictures) + 1) // 2} & set(range(len(pictures)))):
        with suppress(OSError), Image.open(io.BytesIO(pictures[index])) as image:
            image.thumbnail(THUMBNAIL)
            image.save(buffer := io.BytesIO(), "JPEG", quality=80)
            small.append(buffer.getvalue())
    return small
