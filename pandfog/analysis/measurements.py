"""Millilitres and percentages, counted on the source's own voxels."""

from functools import partial
from math import ceil, floor

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from pandfog.image.arrays import Mask
from pandfog.image.segmentation import Segmentation
from pandfog.image.segments import EFFUSION, LESIONS, LUNGS, SIDES, Origin, Segment


class LungFigures(BaseModel, frozen=True, extra="allow"):
    """The figures of one lung or of both. Each further segment in the lungs adds its `KEY_ml`.

    A figure is None if it rests on a header that the anatomy contradicts.
    """

    volume_ml: float | None
    ground_glass_ml: float | None
    consolidation_ml: float | None
    involved_percent: float | None
    """Also None where no lung was found on this side, since 0 would read as clear."""
    involved_range_percent: tuple[float, float] | None = None
    """Where an expert's figure is likely to lie. None if the model is not calibrated."""
    effusion_ml: float | None = None
    """The pleural fluid beside the lung. None if the model does not outline it."""

    def volume_of(self, segment: Segment) -> float | None:
        """The millilitres of a segment that lie in this lung."""
        volume_ml: float | None = getattr(self, f"{segment.key}_ml")
        return volume_ml


class Lungs(BaseModel, frozen=True):
    """The figures of each lung, and of both together."""

    right: LungFigures
    left: LungFigures
    total: LungFigures

    def named(self) -> dict[str, LungFigures]:
        """The rows of a report's table."""
        return {"Right lung": self.right, "Left lung": self.left, "Both lungs": self.total}


class MeasuredSegment(Segment, frozen=True):
    """A row of the table of segments, with its origin and its volume in one scan."""

    origin: Origin
    volume_ml: float | None


def figures_of(
    segmentation: Segmentation, spread: float | None = None
) -> tuple[Lungs, list[MeasuredSegment]]:
    """The figures of each lung, and the volume of each segment. `spread` is the bundle's."""
    geometry = segmentation.geometry
    voxel_ml = np.array(geometry.thickness_mm) * geometry.pixel_area_mm2 / 1000
    label_ml = voxel_ml @ segmentation.voxels_per_label
    right, left = ([side.value] for side in SIDES)
    figures = partial(_lung_figures, segmentation, label_ml, spread)
    segments = [
        MeasuredSegment(
            **dict(segment),
            origin=segmentation.origins[segment.mask],
            volume_ml=round(label_ml @ segmentation.covers(segment), 2),
        )
        for segment in segmentation.segments
    ]
    return Lungs(right=figures(right), left=figures(left), total=figures(right + left)), segments


def involved_range(percent: float, spread: float) -> tuple[float, float]:
    """The percentages whose square roots lie within `spread` of this one's.

    Errors grow about as that root does, because a larger opacity has a longer outline.
    """
    low, high = np.clip(np.sqrt(percent) + np.array([-spread, spread]), 0, 10) ** 2
    return floor(10 * low) / 10, ceil(10 * high) / 10


def _lung_figures(
    segmentation: Segmentation,
    label_ml: NDArray[np.float64],
    spread: float | None,
    sides: list[int],
) -> LungFigures:
    def millilitres(labels: Mask) -> float:
        return round(float(label_ml @ labels), 2)

    lung, effusion = np.isin(segmentation.values[LUNGS], sides), segmentation.values.get(EFFUSION)
    volume_ml = label_ml @ lung
    involved_ml = label_ml @ (lung & (segmentation.values[LESIONS] > 0))
    percent = round(100 * involved_ml / volume_ml, 2) if volume_ml else None
    likely = None if percent is None or spread is None else involved_range(percent, spread)
    inside_ml = {
        f"{segment.key}_ml": millilitres(lung & segmentation.covers(segment))
        for segment in segmentation.segments
        if segment.parent
    }
    return LungFigures(
        volume_ml=millilitres(lung),
        involved_percent=percent,
        involved_range_percent=likely,
        effusion_ml=None if effusion is None else millilitres(np.isin(effusion, sides)),
        **inside_ml,
    )
