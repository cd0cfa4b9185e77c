"""Where each scan of a batch is written, and `summary.csv`."""

import csv
import io
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from pandfog.errors import OutputError, PandfogError, one_line
from pandfog.files import write_whole
from pandfog.results import folder as files
from pandfog.results.report import LungFigures, Lungs, Report, read_report

SUMMARY = "summary.csv"
IDENTITY_COLUMNS = ("patient_id", "study_date", "accession_number", "series_number")
FIGURE_COLUMNS = tuple(f"{lung}_{figure}" for lung in Lungs.model_fields for figure in LungFigures.model_fields)
COLUMNS = (
    "scan",
    "folder",
    "status",
    *IDENTITY_COLUMNS,
    "ct_grade",
    "withheld",
    *FIGURE_COLUMNS,
    "warnings",
    "error",
    "model",
)
FORMULA_STARTS = ("=", "+", "-", "@")


@dataclass(frozen=True)
class Outcome:
    """What became of one scan: a report, or an error."""

    scan: str
    folder: Path
    report: Report | None = None
    error: str | None = None


def claim_folders(out: Path, scans: Iterable[tuple[str, str]]) -> list[Path]:
    """A subfolder for each (name, fingerprint). One with another scan's result is passed over."""
    taken: set[str] = set()
    folders = []
    for name, fingerprint in scans:
        stem = files.folder_name(name)
        for folder in (out / (f"{stem}-{number}" if number > 1 else stem) for number in count(1)):
            if folder.name.casefold() not in taken and _is_free_for(folder, fingerprint):
                taken.add(folder.name.casefold())
                folders.append(folder)
                break
    return folders


def earlier_report(folder: Path) -> Report | None:
    """That of a result which is still whole."""
    with suppress(PandfogError):
        report = read_report(folder / files.REPORT)
        expected = (
            files.LUNGS,
            files.LESIONS,
            files.PAGE,
            *(files.DICOM_FILES if report.source.format == "dicom" else ()),
        )
        return report if all((folder / name).is_file() for name in expected) else None
    return None


def other_results(out: Path, outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Those that earlier batches left in `out`."""
    ours = {outcome.folder for outcome in outcomes}
    found = ((folder, earlier_report(folder)) for folder in sorted(out.glob("*/")) if folder not in ours)
    return [Outcome(report.source.identity.name, folder, report) for folder, report in found if report]


def write_summary(out: Path, outcomes: Sequence[Outcome]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS)
    writer.writeheader()
    for outcome in outcomes:
        writer.writerow({key: _as_text(v) if isinstance(v, str) else v for key, v in _row(outcome).items()})
    try:
        out.mkdir(parents=True, exist_ok=True)
        write_whole(out / SUMMARY, text.getvalue().encode())
    except OSError as error:
        raise OutputError(f"Can't write {out / SUMMARY} ({error.strerror})", "Close it, and run again.") from error


def _is_free_for(folder: Path, fingerprint: str) -> bool:
    with suppress(PandfogError):
        return read_report(folder / files.REPORT).source.fingerprint == fingerprint
    return not folder.exists() or (
        folder.is_dir() and all(f.name in files.FILES or f.name.startswith(".") for f in folder.iterdir())
    )


def _row(outcome: Outcome) -> dict[str, object]:
    row: dict[str, object] = {
        "scan": outcome.scan,
        "folder": outcome.folder.name if outcome.folder.exists() else "",
        "status": "refused",
        "error": outcome.error,
    }
    if report := outcome.report:
        row |= {key: getattr(report.source.identity, key) for key in IDENTITY_COLUMNS} | report.severity.model_dump()
        row |= {f"{lung}_{key}": v for lung, figures in report.lungs.model_dump().items() for key, v in figures.items()}
        row |= {"status": "measured", "warnings": " ".join(report.warnings), "model": report.model.sha256}
    return row


def _as_text(cell: str) -> str:
    """A spreadsheet would run what starts like a formula, even after a semicolon that it takes for a separator."""
    cell = one_line(cell)
    for start in FORMULA_STARTS:
        cell = cell.replace(f";{start}", f";'{start}")
    return f"'{cell}" if cell.startswith(FORMULA_STARTS) else cell
