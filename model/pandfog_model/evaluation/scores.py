"""One scan's score."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from pandfog.analysis.severity import grade_of
from pandfog.errors import UnsuitableScanError
from pandfog.image.arrays import Bytes
from pandfog.image.segments import LEFT_LUNG, RIGHT_LUNG, SIDES
from pandfog.inference.bundle import Bundle
from pandfog.pipeline import segment
from pandfog_model.data.manifest import UNLABELLED, Row
from pandfog_model.evaluation.measures import PARTS, Counts, count, measures
from pandfog_model.evaluation.pictures import worst_slice

SMALLEST_LESION_VOXELS = 100
"""With fewer labelled voxels than this, a volume's overlap with its lesions says little, and is left out of means."""
ON_LESIONS = (
    "lesion_dice",
    "ground_glass_dice",
    "consolidation_dice",
    "surface_dice",
    "sensitivity",
    "f_score",
)


@dataclass(frozen=True)
class Score:
    row: Row
    slices: int
    counts: Counts
    grades: tuple[int | None, int] | None
    """The model's, or None if it is withheld, and the labels'."""
    note: str | None
    picture: Image.Image | None

    @property
    def has_little_lesion(self) -> bool:
        labelled = self.counts[PARTS.index("lesion"), 2]
        return (
            self.slices > 1
            and self.row.lesion is not None
            and bool(labelled < SMALLEST_LESION_VOXELS)
        )

    def measures(self) -> dict[str, float]:
        """Those that count towards means; the others are NaN."""
        left_out = ON_LESIONS if self.has_little_lesion else ()
        values = {
            name: np.nan if name in left_out else float(value)
            for name, value in measures(self.counts).items()
        }
        return values | {
            "grade_agreement": 100.0 * (self.grades[0] == self.grades[1]) if self.grades else np.nan
        }

    def as_row(self) -> dict[str, object]:
        values = {
            name: None if np.isnan(value) else float(value)
            for name, value in measures(self.counts).items()
        }
        grade, labelled_grade = self.grades or (None, None)
        note = self.note or (
            "almost no lesion: left out of the means of overlap" if self.has_little_lesion else None
        )
        names = {"site": self.row.site, "scan": self.row.image.name, "slices": self.slices}
        return {**names, **values, "grade": grade, "labelled_grade": labelled_grade, "note": note}


def score(row: Row, bundle: Bundle) -> Score:
    """A scan that the model refuses scores as empty masks: it is a miss, not a gap."""
    scan = row.load()
    geometry = scan.volume.geometry
    try:
        with row.named_in_errors(but=UnsuitableScanError):
            result = segment(scan.volume, model=bundle)
        lungs, lesions = (geometry.to_axial(mask.T) for mask in (result.lungs, result.lesions))
        note = result.report.severity.withheld if len(lungs) > 1 else None
    except UnsuitableScanError as error:
        lungs = lesions = np.zeros(geometry.axial_shape, np.uint8)
        note = error.cause
    grades = None
    if len(lungs) > 1 and scan.lung is not None and scan.lesion is not None:
        known = ~(scan.lung == UNLABELLED).any(axis=(1, 2))
        if scan.lung[known].any():
            sides = _sides(lungs[known])
            labelled = _grade(
                sides * ((scan.lung[known] | scan.lesion[known]) > 0), scan.lesion[known]
            )
            grades = None if note else _grade(lungs[known], lesions[known]), labelled
    counts = count(lungs, lesions, scan.lung, scan.lesion, geometry.axial_spacing_mm)
    picture = (
        None if scan.lesion is None else worst_slice(scan.volume, lesions > 0, scan.lesion > 0)
    )
    return Score(row, len(lungs), counts, grades, note, picture)


def _sides(lungs: Bytes) -> Bytes:
    """A side for every voxel, as labels may have none: the model's, or else by the column between its lungs."""
    columns = np.arange(lungs.shape[2])
    widths = [(lungs == side.value).sum(axis=(0, 1)) for side in SIDES]
    middle = (
        np.mean([np.average(columns, weights=w) for w in widths])
        if all(map(np.any, widths))
        else columns.mean()
    )
    return np.where(
        lungs > 0,
        lungs,
        np.where(columns < middle, RIGHT_LUNG.value, LEFT_LUNG.value).astype(np.uint8),
    )


def _grade(lungs: Bytes, lesions: Bytes) -> int:
    shares = [
        float(np.mean(lesions[lungs == side.value] > 0)) for side in SIDES if side.value in lungs
    ]
    return grade_of(100 * max(shares, default=0))
