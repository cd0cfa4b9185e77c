"""Millilitres and percentages, counted on the source's own voxels."""

from collections.abc import Mapping, Sequence
from math import ceil, floor
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from pandfog.analysis.densities import Densities
from pandfog.image.arrays import Bytes, Mask
from pandfog.image.lobes import FIVE_LOBES
from pandfog.image.segmentation import Segmentation
from pandfog.image.segments import EFFUSION, LESIONS, LOBES, LUNGS, SIDES, Origin, Segment
from pandfog.image.volume import Volume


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
    """Where an expert's figure is likely to lie. None in doubt, or for an uncalibrated model."""
    effusion_ml: float | None = None
    """The pleural fluid beside the lung. None if the model does not outline it."""
    mean_hu: float | None = None
    low_attenuation_percent: float | None = None
    well_aerated_percent: float | None = None
    peripheral_percent: float | None = None
    """The share of the opacity that lies near the chest wall. None where there is no opacity."""
    histogram_percent: tuple[float, ...] | None = None
    """The share of the lung in each bin of `HISTOGRAM_EDGES_HU`."""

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


class LobeFigures(LungFigures, frozen=True):
    """The figures of one lobe. It has no effusion and no range of its own."""

    score: int | None = Field(None, ge=0, le=5)
    """Its part of the CT severity score. None where that is withheld."""


class Lobes(BaseModel, frozen=True):
    """The figures of each lobe."""

    right_upper: LobeFigures
    right_middle: LobeFigures
    right_lower: LobeFigures
    left_upper: LobeFigures
    left_lower: LobeFigures

    def named(self) -> dict[str, LobeFigures]:
        """The rows of a report's table."""
        return {lobe.name: getattr(self, lobe.key) for lobe in FIVE_LOBES}


class MeasuredSegment(Segment, frozen=True):
    """A row of the table of segments, with its origin and its volume in one scan."""

    origin: Origin
    volume_ml: float | None

    def plain(self) -> Segment:
        """The row without what belongs to one scan."""
        return Segment.model_validate(dict(self), extra="ignore")


def figures_of(
    segmentation: Segmentation, volume: Volume
) -> tuple[Lungs, Lobes | None, list[MeasuredSegment]]:
    """Measure each lung, each lobe if there are any, and each segment."""
    geometry = segmentation.geometry
    voxel_ml = np.array(geometry.thickness_mm) * geometry.pixel_area_mm2 / 1000
    label_ml, densities = (
        voxel_ml @ segmentation.voxels_per_label,
        Densities.of(segmentation, volume),
    )
    segments = [
        MeasuredSegment(
            **dict(segment),
            origin=segmentation.origins[segment.mask],
            volume_ml=round(float(label_ml @ segmentation.covers(segment)), 2),
        )
        for segment in segmentation.segments
    ]
    parts = part_figures(label_ml, segmentation.values, segmentation.segments, densities)
    return *parts, segments


def part_figures(
    label_ml: NDArray[np.float64],
    values: Mapping[str, Bytes],
    segments: Sequence[Segment],
    densities: Densities | None = None,
) -> tuple[Lungs, Lobes | None]:
    """The figures of the lungs and the lobes, from each label's volume and its mask values."""

    def millilitres(labels: Mask) -> float:
        return round(float(label_ml @ labels), 2)

    def shared_figures(part: Mask) -> dict[str, Any]:
        volume_ml, involved_ml = label_ml @ part, label_ml @ (part & (values[LESIONS] > 0))
        inside = [segment for segment in segments if segment.parent]
        return {
            "volume_ml": millilitres(part),
            "involved_percent": round(100 * involved_ml / volume_ml, 2) if volume_ml else None,
            **{f"{s.key}_ml": millilitres(part & (values[s.mask] == s.value)) for s in inside},
            **(densities.figures(part) if densities else {}),
        }

    def lung_figures(*sides: int) -> LungFigures:
        figures = shared_figures(np.isin(values[LUNGS], sides))
        if EFFUSION in values:
            figures["effusion_ml"] = millilitres(np.isin(values[EFFUSION], sides))
        return LungFigures(**figures)

    right, left = (side.value for side in SIDES)
    lungs = Lungs(
        right=lung_figures(right), left=lung_figures(left), total=lung_figures(right, left)
    )
    lobes = None
    if LOBES in values:
        lobes = Lobes.model_validate(
            {lobe.key: shared_figures(values[LOBES] == lobe.value) for lobe in FIVE_LOBES}
        )
    return lungs, lobes


def with_ranges(lungs: Lungs, spread: float) -> Lungs:
    """Give each involved percentage its range. `spread` is the bundle's."""
    ranged = {
        side: lung.model_copy(update={"involved_range_percent": involved_range(percent, spread)})
        for side, lung in lungs
        if (percent := lung.involved_percent) is not None
    }
    return lungs.model_copy(update=ranged)


def involved_range(percent: float, spread: float) -> tuple[float, float]:
    """The percentages whose square roots lie within `spread` of this one's.

    Errors grow about as that root does, because a larger opacity has a longer outline.
    """
    low, high = np.clip(np.sqrt(percent) + np.array([-spread, spread]), 0, 10) ** 2
    return floor(10 * low) / 10, ceil(10 * high) / 10
