"""How much of the lungs each stack of a study shows, judged from the air in a few slices."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import cc3d
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pandfog.errors import ScanError
from pandfog.image.arrays import Floats, Hounsfield, Mask, inner
from pandfog.image.hounsfield import require_hounsfield
from pandfog.image.volume import Geometry, Volume
from pandfog.process.cores import thread_pool
from pandfog.scans.stacks import Stack

SAMPLES = 16
SAME_COVERAGE = 0.85
"""Stacks with this share of the most lung count as equal, since the samples are only rough."""
GAS_BELOW_HU, LUNG_BELOW_HU = -950, -300
SMALLEST_LUNG_MM2 = 100
FURTHER_MM = 3.0
"""A stack reaches further than another only if it does so by more than this."""


@dataclass(frozen=True)
class _Coverage:
    """How much lung a stack shows, and where it stops short."""

    lung_ml: float = 0.0
    geometry: Geometry | None = None
    missed: list[NDArray[np.float64]] = field(default_factory=list)
    """For each end slice that still shows lung, a point just beyond it, in RAS millimetres."""

    def contains(self, point: NDArray[np.float64]) -> bool:
        if not self.geometry:
            return False
        index = np.linalg.solve(np.array(self.geometry.affine), point)[:3]
        return bool(((index >= -0.5) & (index <= np.array(self.geometry.shape[::-1]) - 0.5)).all())


def best_covering(stacks: Sequence[Stack]) -> list[Stack]:
    """The stacks that show about the most lung, except any that ends where another shows more."""
    coverages = [_coverage(stack) for stack in stacks]
    most_ml = max(coverage.lung_ml for coverage in coverages)
    equals = [
        (stack, coverage)
        for stack, coverage in zip(stacks, coverages, strict=True)
        if coverage.lung_ml >= SAME_COVERAGE * most_ml
    ]

    def short_ends(coverage: _Coverage) -> int:
        return sum(any(other.contains(point) for _, other in equals) for point in coverage.missed)

    counts = [short_ends(coverage) for _, coverage in equals]
    return [stack for (stack, _), count in zip(equals, counts, strict=True) if count == min(counts)]


def _coverage(stack: Stack) -> _Coverage:
    """Estimate a stack's coverage from a sample of its slices.

    A stack with some damaged slices still competes, so that its fault is reported and not hidden.
    """
    count = len(stack.frames)
    sampled = {int((k + 0.5) * count / SAMPLES) for k in range(SAMPLES)}
    try:
        volume = Volume(stack.planes, stack.geometry)
        with thread_pool() as pool:
            reads = {index: pool.submit(volume.plane, index) for index in {*sampled, 0, count - 1}}
            planes = {index: read.result() for index, read in reads.items() if not read.exception()}
        sample = [planes[index] for index in sampled if index in planes]
        if not sample:
            reads[min(sampled)].result()  # raises the error that kept it from being read
        require_hounsfield(sample)
    except ScanError:
        return _Coverage()
    geometry = volume.geometry
    _, rows, columns = geometry.shape
    plane_mm2 = rows * columns * geometry.pixel_area_mm2
    air_share = float(np.mean([_enclosed_air(_shrunk(plane, 64)).mean() for plane in sample]))
    beyond = 0.5 + FURTHER_MM / geometry.spacing_mm[0]
    missed = [
        np.array(geometry.affine) @ (columns / 2, rows / 2, end + step, 1)
        for end, step in ((0, -beyond), (count - 1, beyond))
        if end in planes and _lung_share(planes[end]) * plane_mm2 >= SMALLEST_LUNG_MM2
    ]
    return _Coverage(air_share * plane_mm2 * sum(geometry.thickness_mm) / 1000, geometry, missed)


def _lung_share(plane: Hounsfield) -> float:
    """The share of a plane that is lung. The trachea and stomach are pure gas, and don't count."""
    hu = _shrunk(plane, 128)
    return float(np.mean(inner(_enclosed_air(hu)) & (hu > GAS_BELOW_HU)))


def _shrunk(plane: Hounsfield, side: int) -> Floats:
    return np.asarray(
        Image.fromarray(plane.astype(np.float32)).resize((side, side), Image.Resampling.BOX)
    )


def _enclosed_air(hu: Floats) -> Mask:
    """The pixels of air or lung that are not connected to the air outside the body."""
    pieces = cc3d.connected_components(
        np.pad(hu < LUNG_BELOW_HU, 1, constant_values=True), connectivity=8
    )
    return np.asarray((pieces > 0) & (pieces != pieces[0, 0]))[1:-1, 1:-1]
