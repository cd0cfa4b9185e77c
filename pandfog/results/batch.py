"""Where each scan of a batch is written, and `summary.csv`."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from pandfog.analysis.densities import HISTOGRAM_EDGES_HU
from pandfog.analysis.measurements import Lobes, Lungs
from pandfog.errors import OutputError, PandfogError
from pandfog.image.volume import AIR_HU
from pandfog.results import folder as files
from pandfog.results.report import Report, read_report
from pandfog.results.wording import as_cell
from pandfog.storage.ownership import is_ours, require_replaceable, write_output

SUMMARY = "summary.csv"
IDENTITY_COLUMNS = ("patient_id", "study_date", "accession_number", "series_number")
UID_COLUMNS = ("study_uid", "series_uid")
SOURCE_COLUMNS = ("age_years", "sex", "scanner", "kernel", "slice_thickness_mm", "contrast")
FIGURES = ("volume_ml", "ground_glass_ml", "consolidation_ml", "involved_percent")
LATER_FIGURES = ("effusion_ml", "involved_low_percent", "involved_high_percent")
DENSITIES = ("mean_hu", "well_aerated_percent", "low_attenuation_percent", "peripheral_percent")
LOBE_FIGURES = (*FIGURES, "score", *DENSITIES)
HISTOGRAM_COLUMNS = tuple(f"total_percent_from_{hu}_hu" for hu in (AIR_HU, *HISTOGRAM_EDGES_HU))
RELEASED_COLUMNS = (
    "scan",
    "folder",
    "status",
    *IDENTITY_COLUMNS,
    "ct_grade",
    "withheld",
    *(f"{lung}_{figure}" for lung in Lungs.model_fields for figure in FIGURES),
    "warnings",
    "error",
    "model",
)
"""The columns of release 0.1.0. Later ones follow them, so that these keep their places."""
COLUMNS = (
    *RELEASED_COLUMNS,
    "needs_review",
    "duplicate_of",
    *UID_COLUMNS,
    *SOURCE_COLUMNS,
    "release",
    *(f"{lung}_{figure}" for lung in Lungs.model_fields for figure in LATER_FIGURES),
    "review",
    "ct_score",
    *(f"{lung}_{figure}" for lung in Lungs.model_fields for figure in DENSITIES),
    *(f"{lobe}_{figure}" for lobe in Lobes.model_fields for figure in LOBE_FIGURES),
    *HISTOGRAM_COLUMNS,
)


@dataclass(frozen=True)
class Outcome:
    """What became of one scan: a report, an error, or the folder of the scan that it repeats."""

    scan: str
    folder: Path
    report: Report | None = None
    error: str | None = None
    duplicate_of: Path | None = None


def claim_folders(out: Path, scans: Iterable[tuple[str, str]]) -> list[Path]:
    """Choose a subfolder for each (name, fingerprint), skipping any with another scan's result."""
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


def number_folders(out: Path, fingerprints: Sequence[str]) -> list[Path]:
    """Choose subfolders that name no scan. A scan that has a result in one gets that one again."""
    earlier = {
        report.source.fingerprint: folder
        for folder in out.glob("scan-*/")
        if (report := earlier_report(folder)) and not report.source.identity.name
    }
    folders, taken = list[Path](), set(earlier.values())
    for place, fingerprint in enumerate(fingerprints, 1):
        candidates = (out / f"scan-{number:03}" for number in count(place))
        free = (f for f in candidates if f not in taken and _is_free_for(f, fingerprint))
        folders.append(earlier.pop(fingerprint) if fingerprint in earlier else next(free))
        taken.add(folders[-1])
    return folders


def require_one_key(out: Path, key_id: str) -> None:
    """Refuse to put pseudonyms beside names, which would link them, or beside another key's."""
    if any(o.report and o.report.source.pseudonym_key != key_id for o in other_results(out, ())):
        raise OutputError(
            f"{out} holds results that were made with another pseudonym key, or with none",
            "Give the same --pseudonym-key as before, or another folder.",
        )


def earlier_report(folder: Path) -> Report | None:
    """The report of the result in this folder, or None if there is no complete result."""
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
    """The results that earlier batches left in `out`."""
    ours = {outcome.folder for outcome in outcomes}
    found = (
        (folder, earlier_report(folder)) for folder in sorted(out.glob("*/")) if folder not in ours
    )
    return [
        Outcome(report.source.identity.name, folder, report) for folder, report in found if report
    ]


def claim_summary(out: Path) -> None:
    """Raise `OccupiedError` unless the summary may be replaced.

    One that is known only by its content is put on record now, while it still agrees with the
    results that the batch may make again.
    """
    path = out / SUMMARY
    require_replaceable([path], is_summary)
    if path.exists() and not is_ours(path):
        write_output(path, path.read_bytes())


def write_summary(out: Path, outcomes: Sequence[Outcome]) -> None:
    write_output(out / SUMMARY, _table(map(_cells, outcomes)), is_summary)


def _table(rows: Iterable[Mapping[str, str]], columns: Sequence[str] = COLUMNS) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, columns)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def _cells(outcome: Outcome) -> dict[str, str]:
    """The cells of a scan's row, as text that is safe in a spreadsheet."""
    return {
        key: as_cell(value) if isinstance(value, str) else str(value)
        for key, value in _row(outcome).items()
        if value is not None and key in COLUMNS
    }


def is_summary(path: Path) -> bool:
    """Whether a file is laid out exactly as our summary, and each row agrees with its result."""
    with suppress(ValueError, csv.Error):
        content = path.read_bytes()
        rows = list(csv.DictReader(io.StringIO(content.decode(), newline="")))
        columns = COLUMNS if COLUMNS[-1].encode() in content else RELEASED_COLUMNS
        return _table(rows, columns) == content and all(
            _agrees(row, path.parent / row["folder"]) for row in rows
        )
    return False


def _agrees(row: dict[str, str], folder: Path) -> bool:
    """Whether a row is what we would write for the result in this folder."""
    report = earlier_report(folder) if row["folder"] and row["status"] == "measured" else None
    if not report or report.model.sha256 != row["model"]:  # its result was removed, or made again
        return row["status"] in ("measured", "refused", "duplicate")
    expected = _cells(Outcome("", folder, report)) | {"scan": row["scan"]}
    return all(cell == expected.get(column, "") for column, cell in row.items())


def _is_free_for(folder: Path, fingerprint: str) -> bool:
    """Whether a folder holds this scan's result, or else no result and none of a user's files."""
    with suppress(PandfogError):
        return read_report(folder / files.REPORT).source.fingerprint == fingerprint
    return not folder.exists() or (
        folder.is_dir()
        and all(
            f.name.startswith(".") or is_ours(f, files.is_result_file) for f in folder.iterdir()
        )
    )


def _row(outcome: Outcome) -> dict[str, object]:
    row: dict[str, object] = {
        "scan": outcome.scan,
        "folder": outcome.folder.name if outcome.folder.exists() else "",
        "status": "refused",
        "error": outcome.error,
    }
    if report := outcome.report:
        row |= {
            key: getattr(report.source.identity, key) for key in (*IDENTITY_COLUMNS, *UID_COLUMNS)
        }
        row |= {key: getattr(report.source, key) for key in SOURCE_COLUMNS}
        row["slice_thickness_mm"] = round(report.source.slice_thickness_mm or 0, 3) or None
        row |= zip(HISTOGRAM_COLUMNS, report.lungs.total.histogram_percent or (), strict=False)
        for part, measured in (*report.lungs, *(report.lobes or ())):
            figures = measured.model_dump()
            low, high = figures["involved_range_percent"] or (None, None)
            figures.update(involved_low_percent=low, involved_high_percent=high)
            row |= {f"{part}_{key}": value for key, value in figures.items()}
        row |= {
            **report.severity.model_dump(),
            "review": report.review.state,
            "status": "measured",
            "needs_review": int(bool(report.doubts)),
            "warnings": " ".join(report.warnings),
            "model": report.model.sha256,
            "release": report.release,
        }
    if outcome.duplicate_of:
        row |= {"status": "duplicate", "duplicate_of": outcome.duplicate_of.name}
    return row
