"""Millilitres and percentages, counted on the source's own voxels."""

from functools import partial

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from pandfog.image.arrays import Mask
from pandfog.image.segmentation import Segmentation
from pandfog.image.segments import LESIONS, SIDES, Origin, Segment


class LungFigures(BaseModel, frozen=True, extra="allow"):
    """The figures of one lung or of both. Each further segment in the lungs adds its `KEY_ml`."""

    volume_ml: float
    ground_glass_ml: float
    consolidation_ml: float
    involved_percent: float | None
    """None where no lung was found on this side, since 0 would read as clear."""

    def volume_of(self, segment: Segment) -> float:
        """The millilitres of a segment that lie in this lung."""
        return float(getattr(self, f"{segment.key}_ml"))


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
    volume_ml: float


def measure(segmentation: Segmentation) -> tuple[Lungs, list[MeasuredSegment]]:
    """The figures of each lung, and the volume of each segment."""
    geometry = segmentation.geometry
    voxel_ml = np.array(geometry.thickness_mm) * geometry.pixel_area_mm2 / 1000
    label_ml = voxel_ml @ segmentation.voxels_per_label
    right, left = map(segmentation.covers, SIDES)
    figures = partial(_lung_figures, segmentation, label_ml)
    segments = [
        MeasuredSegment(
            **dict(segment),
            origin=segmentation.origins[segment.mask],
            volume_ml=round(label_ml @ segmentation.covers(segment), 2),
        )
        for segment in segmentation.segments
    ]
    return Lungs(right=figures(right), left=figures(left), total=figures(right | left)), segments


def _lung_figures(
    segmentation: Segmentation, label_ml: NDArray[np.float64], lung: Mask
) -> LungFigures:
    volume_ml = label_ml @ lung
    involved_ml = label_ml @ (lung & (segmentation.values[LESIONS] > 0))
    inside_ml = {
        f"{segment.key}_ml": round(float(label_ml @ (lung & segmentation.covers(segment))), 2)
        for segment in segmentation.segments
        if segment.parent
    }
    return LungFigures(
        volume_ml=round(volume_ml, 2),
        involved_percent=round(100 * involved_ml / volume_ml, 2) if volume_ml else None,
        **inside_ml,
    )
