"""The change between two results of one patient."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from pandfog.analysis.change import Change, LobeChange, change_points, judge_change
from pandfog.errors import ComparisonError
from pandfog.image.segments import EFFUSION
from pandfog.image.source import Identity
from pandfog.results.html import render
from pandfog.results.key_slices import read_key_slices
from pandfog.results.report import NOTICE, Report, read_report

BREATH_SHARE = 0.15
LOBES_NOTE = (
    "Lobes are outlined anew in each scan, so part of a lobe's change may be a moved border."
)


class Comparison(BaseModel, frozen=True):
    """The change in each lung between two scans, with the warnings that qualify it."""

    schema_version: Literal[1] = 1
    notice: str = NOTICE
    lungs: dict[str, Change]
    lobes: dict[str, LobeChange]
    """Empty unless both results have lobes."""
    ct_grades: tuple[int | None, int | None]
    ct_scores: tuple[int | None, int | None]
    study_dates: tuple[str, str]
    warnings: list[str]


@dataclass(frozen=True)
class Pair:
    """Two results and their comparison."""

    folders: tuple[Path, Path]
    reports: tuple[Report, Report]
    comparison: Comparison

    def page(self) -> str:
        """Render the comparison as a self-contained HTML page."""
        pictures = list(map(read_key_slices, self.folders))
        shown = {"comparison": self.comparison, "reports": self.reports, "pictures": pictures}
        return render("comparison.html", __package__, lobes_note=LOBES_NOTE, **shown)


def compare(earlier_folder: Path, later_folder: Path) -> Pair:
    """Compare two results. Raises `ComparisonError` unless they are of one patient, in order."""
    earlier, later = reports = read_report(earlier_folder), read_report(later_folder)
    warnings = [
        *_same_patient(earlier.source.identity, later.source.identity),
        *_differences(earlier, later),
    ]
    whole = not (earlier.severity.withheld or later.severity.withheld)
    comparison = Comparison(
        lungs={
            side: judge_change(before, getattr(later.lungs, side), whole)
            for side, before in earlier.lungs
        },
        lobes={
            key: LobeChange(earlier=before, later=after, change_points=change_points(before, after))
            for (key, before), (_, after) in zip(
                earlier.lobes or (), later.lobes or (), strict=False
            )
        },
        ct_scores=(earlier.severity.ct_score, later.severity.ct_score),
        ct_grades=(earlier.severity.ct_grade, later.severity.ct_grade),
        study_dates=(earlier.source.identity.study_date, later.source.identity.study_date),
        warnings=warnings,
    )
    first, second = (
        path if path.is_dir() else path.parent for path in (earlier_folder, later_folder)
    )
    return Pair((first, second), reports, comparison)


def _same_patient(earlier: Identity, later: Identity) -> list[str]:
    """Refuse two patients or the wrong order, and return a warning if the match is uncertain."""
    if conflicts := earlier.conflicts_with(later):
        raise ComparisonError(
            f"These are two patients: the {' and the '.join(conflicts)} differ",
            "Give two results of one patient.",
        )
    moments = [
        (who.study_date, who.study_time if earlier.study_time and later.study_time else "")
        for who in (earlier, later)
    ]
    if earlier.study_date and later.study_date and moments[0] > moments[1]:
        raise ComparisonError(
            "The first result is from the later study", "Give the earlier one first."
        )
    if earlier.is_same_as(later):
        return []
    missing = "issuers of their ids" if earlier.patient_id and later.patient_id else "ids"
    return [f"It is not certain that these are one patient: the {missing} are not in both results."]


def _is_guided(report: Report) -> bool:
    """Whether a guided network made the outline. No other gives effusion."""
    return any(s.mask == EFFUSION and s.origin != "given" for s in report.segments)


def _differences(earlier: Report, later: Report) -> list[str]:
    """Warnings about all that could change the figures without any change in the disease."""
    found = [
        f"The {when} scan has no grade, so no change can be judged. {report.severity.withheld}"
        for when, report in (("earlier", earlier), ("later", later))
        if report.severity.withheld
    ]
    found += [
        f"The {when} result needs review. {doubt.reason}"
        for when, report in (("earlier", earlier), ("later", later))
        for doubt in report.doubts
    ]
    given = [
        ({s.mask for s in r.segments if s.origin != "model"}, r.lobes_origin in (None, "model"))
        for r in (earlier, later)
    ]
    if given[0] != given[1]:
        found.append("Masks that were given in one result are the model's in the other.")
    sources = earlier.source, later.source
    protocols = {
        "kernels": [s.kernel or "unknown" for s in sources],
        "slice thicknesses": [f"{s.slice_thickness_mm or s.spacing_mm[2]:.2g} mm" for s in sources],
        "tube voltages": [f"{s.tube_kv:g} kV" if s.tube_kv else "unknown" for s in sources],
        "uses of contrast": ["given" if s.contrast else "none recorded" for s in sources],
    }
    found += [
        f"The protocols differ in their {what}: {a}, then {b}."
        for what, (a, b) in protocols.items()
        if a != b
    ]
    if earlier.model.sha256 != later.model.sha256:
        found.append("Two different models made these results. Measure both scans with one.")
    elif earlier.release != later.release:
        found.append("Two different releases made these results. Measure both scans with one.")
    fluid_ml = [report.lungs.total.effusion_ml for report in (earlier, later)]
    if any(ml is not None for ml in fluid_ml):
        before, after = ("not assessed" if ml is None else f"{ml:.0f} ml" for ml in fluid_ml)
        found.append(f"Effusion: {before}, then {after}.")
    if earlier.model.sha256 == later.model.sha256 and _is_guided(earlier) != _is_guided(later):
        found.append(
            "Only one scan had the model's second opinion, which can move the figures by itself. "
            "Compare the outlines."
        )
    before_ml, after_ml = earlier.lungs.total.volume_ml, later.lungs.total.volume_ml
    if (
        before_ml
        and after_ml
        and abs(after_ml - before_ml) > BREATH_SHARE * max(before_ml, after_ml)
    ):
        found.append(
            f"Lung volume went from {before_ml:.0f} to {after_ml:.0f} ml. "
            "Another depth of breath, fluid, or lung too dense to be outlined, "
            "moves the percentages by itself."
        )
    return found
