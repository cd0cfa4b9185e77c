"""One scan's score."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from pandfog.analysis.severity import grade_of
from pandfog.errors import UnsuitableScanError
from pandfog.image.arrays import Bytes
from pandfog.image.segments import EFFUSION, LEFT_LUNG, RIGHT_LUNG, SIDES
from pandfog.inference.bundle import Bundle
from pandfog.pipeline import segment
from pandfog_model.data.manifest import UNLABELLED, Row
from pandfog_model.evaluation.measures import (
    PARTS,
    Counts,
    count,
    count_effusion,
    count_slices,
    measures,
)
from pandfog_model.evaluation.pictures import worst_slice

SMALLEST_LESION_VOXELS = 100
"""A volume with fewer labelled lesion voxels than this is left out of the means of overlap.

Overlap with so small a lesion says little about a model.
"""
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
    """The result of comparing a model's masks for one scan with its labels."""

    row: Row
    slices: int
    counts: Counts
    grades: tuple[int | None, int] | None
    """The model's severity grade (None if withheld), and the grade that the labels give."""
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
        """Return the scan's metrics, with NaN for those that don't count towards means."""
        left_out = ON_LESIONS if self.has_little_lesion else ()
        values = {
            name: np.nan if name in left_out else float(value)
            for name, value in measures(self.counts).items()
        }
        return values | {
            "grade_agreement": 100.0 * (self.grades[0] == self.grades[1]) if self.grades else np.nan
        }

    def as_row(self) -> dict[str, object]:
        """Return the score as a table row, with None for undefined metrics."""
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
    """Segment a manifest row's scan with `bundle`, and compare the result with its labels.

    A scan that the model refuses is scored as if its masks were empty, so it counts as a miss.
    """
    scan = row.load()
    geometry = scan.volume.geometry
    lungs = lesions = effusion = np.zeros(geometry.axial_shape, np.uint8)
    try:
        with row.named_in_errors(but=UnsuitableScanError):
            result = segment(scan.volume, model=bundle)
        lungs, lesions = (geometry.to_axial(mask.T) for mask in (result.lungs, result.lesions))
        if scan.effusion is not None and EFFUSION in result.segmentation.values:
            effusion = geometry.to_axial(result.segmentation.mask(EFFUSION).T)
        note = result.report.severity.withheld if len(lungs) > 1 else None
    except UnsuitableScanError as error:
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
    if scan.effusion is not None:
        counts += count_effusion(effusion > 0, lesions > 0, scan.effusion > 0)
    if scan.marked is not None:
        counts += count_slices(lesions > 0, scan.marked, geometry.axial_spacing_mm)
    picture = (
        None if scan.lesion is None else worst_slice(scan.volume, lesions > 0, scan.lesion > 0)
    )
    return Score(row, len(lungs), counts, grades, note, picture)


def _sides(lungs: Bytes) -> Bytes:
    """Assign every voxel to the left or right side, because labels may not tell them apart.

    Voxels in the predicted lungs keep their side. The others are divided at the column midway
    between those lungs.
    """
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
    """Return the severity grade of the more involved lung."""
    shares = [
        float(np.mean(lesions[lungs == side.value] > 0)) for side in SIDES if side.value in lungs
    ]
    return grade_of(100 * max(shares, default=0))
