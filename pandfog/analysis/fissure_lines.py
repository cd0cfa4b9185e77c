"""Moving the estimated fissures to the fine lines that the scan shows near them.

A fissure is a sheet a little denser than the lung on both sides, and no vessel crosses it. One
voxel of it is lost in noise, so the evidence is summed along smooth surfaces near the estimate, as
in semi-global matching. Where no surface stands out, the estimate stays.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pandfog.image.arrays import Bytes, Floats, Indices, Mask
from pandfog.image.grid import Grid
from pandfog.inference.fissures import FISSURES, Fissure, interpolated
from pandfog.inference.preprocessing import Preprocessing

LINE_SPACING_MM, STEP_MM = 2.5, 1.25
"""A fissure is sought along lines that cross it this far apart, in steps of this length."""
REACH_STEPS, FLANK_STEPS = 16, 2
"""How far it may move, and how far from it the lung is sampled for comparison."""
CLEARANCE_CELLS = 2
"""The horizontal fissure is sought no nearer to the oblique one, which would attract it."""
CONTRAST_HU = 30
"""A sample's contrast counts up to this much, so that a vessel weighs no more than a fissure."""
VESSEL_ABOVE_HU, VESSEL_COST = -600, 0.5
BEND_COST, DISTANCE_COST, MEMORY = 0.5, 0.12, 0.9
"""The costs of a step aside and of the full reach; the share of evidence that is passed on."""
PATCH_LINES, SEEN_EVIDENCE, LEAST_NOISE = 5, (0.42, 0.62), 0.1
"""A fissure comes to be seen over this range of a patch's mean evidence, in units of its noise."""
NEAR_LINES, FAR_LINES = 1.2, 5
"""A move is smoothed over the first distance, and carried into unseen parts over the second."""
FAR_WEIGHT, ESTIMATE_WEIGHT, SMALLEST_PATCH = 0.1, 0.005, 0.1
"""What a distant move and no move count for, beside a near one; and how little lung is trusted."""


@dataclass(frozen=True)
class LungImages:
    """A scan and its lung mask on the network's grid."""

    images: Bytes
    lungs: Bytes
    grid: Grid
    settings: Preprocessing


def moved_to_lines(surfaces: list[Floats], scan: LungImages) -> list[Floats]:
    """Return the surfaces of `FISSURES`, moved where the images show them."""
    right, left = (_moved(FISSURES[index], surfaces[index], scan) for index in (1, 2))
    return [_moved(FISSURES[0], surfaces[0], scan, in_front_of=right), right, left]


def _moved(
    fissure: Fissure, surface: Floats, scan: LungImages, in_front_of: Floats | None = None
) -> Floats:
    """Move one surface. The horizontal one is sought only `in_front_of` the oblique one."""
    spacing_mm = list(scan.grid.spacing_mm)
    step = STEP_MM / spacing_mm.pop(fissure.axis)
    strides = [max(1, round(LINE_SPACING_MM / mm)) for mm in spacing_mm]
    lines = np.s_[:: strides[0], :: strides[1]]
    sides, grey = (np.moveaxis(a, fissure.axis, 2)[lines] for a in (scan.lungs, scan.images))
    lung = sides == fissure.side
    if in_front_of is not None:
        rows = np.arange(0, len(surface), strides[0])[:, None, None]
        lung &= rows + CLEARANCE_CELLS < in_front_of[:, lines[1]].T
    crossed = np.argwhere(_along(lung, surface[lines][..., None])[..., 0])
    if not len(crossed):
        return surface
    first, last = crossed.min(axis=0), crossed.max(axis=0)
    box = np.s_[first[0] : last[0] + 1, first[1] : last[1] + 1]
    reach = REACH_STEPS + FLANK_STEPS
    places = surface[lines][box][..., None] + np.arange(-reach, reach + 1, dtype=np.float32) * step
    below, above = (_along(grey[box], places + half) for half in (-0.5, 0.5))
    (low_hu, high_hu), share = scan.settings.window_hu, places + 0.5 - np.floor(places + 0.5)
    hu = low_hu + (below * (1 - share) + above * share) * ((high_hu - low_hu) / 255)
    shift = _steps_to_fissure(hu, _along(lung[box], places)) * np.float32(step)
    for axis, stride in enumerate(strides):
        shift = interpolated(shift, np.arange(surface.shape[axis]) / stride - first[axis], axis)
    return surface + shift


def _along(lines: NDArray[Any], places: NDArray[Any]) -> NDArray[Any]:
    """The cells at these places of each line, which runs along the last axis."""
    return np.take_along_axis(lines, places.astype(np.intp).clip(0, lines.shape[2] - 1), 2)


def _steps_to_fissure(hu: Floats, in_lung: Mask) -> Floats:
    """For each line of samples, how far from its middle the fissure lies, or 0 if none is seen."""
    starts = 0, FLANK_STEPS, 2 * FLANK_STEPS
    before, middle, beyond = (np.s_[..., start : start + 2 * REACH_STEPS + 1] for start in starts)
    rises = [((hu[middle] - hu[flank]) / CONTRAST_HU).clip(-1, 1) for flank in (before, beyond)]
    clear, vessel = in_lung & (hu < VESSEL_ABOVE_HU), in_lung & (hu >= VESSEL_ABOVE_HU)
    usable = clear[before] & clear[middle] & clear[beyond]
    evidence = (rises[0] + rises[1]) / 2 * usable
    noise = max(LEAST_NOISE, np.sqrt(np.square(evidence).sum() / (usable.sum() + 1)))
    at_vessel = vessel[before] | vessel[middle] | vessel[beyond]
    chosen = _smoothest(evidence - np.float32(VESSEL_COST) * at_vessel)
    found, inside = (
        _along(values, chosen[..., None])[..., 0] for values in (evidence, in_lung[middle])
    )
    mean = _blurred(found, PATCH_LINES) / (_blurred(inside, PATCH_LINES) + SMALLEST_PATCH)
    seen = np.interp(mean / noise, SEEN_EVIDENCE, (0, 1)) * inside
    steps, weight = (
        _blurred(values, NEAR_LINES) + FAR_WEIGHT * _blurred(values, FAR_LINES)
        for values in (seen * (chosen - REACH_STEPS), seen)
    )
    return np.asarray(steps / (weight + ESTIMATE_WEIGHT), np.float32)


def _smoothest(evidence: Floats) -> Indices:
    """For each line, the sample on the surface that gathers the most evidence for its bending."""
    totals = evidence - DISTANCE_COST * np.linspace(-1, 1, evidence.shape[2], dtype=np.float32) ** 2
    for axis in (1, 0):
        own = np.moveaxis(totals, axis, 0)
        both_ways = np.stack([own, own[::-1]], axis=1)
        for previous, current in pairwise(both_ways):
            best, aside = previous.copy(), previous - BEND_COST
            np.maximum(best[..., 1:], aside[..., :-1], out=best[..., 1:])
            np.maximum(best[..., :-1], aside[..., 1:], out=best[..., :-1])
            current += MEMORY * best
        # Back to about the scale of the evidence, which the cost of bending is set against.
        totals = np.moveaxis(both_ways[:, 0] + both_ways[::-1, 1] - own, 0, axis) * (
            1.5 - 1.5 * MEMORY
        )
    return np.asarray(totals.argmax(axis=2))


def _blurred(plane: NDArray[Any], sigma: float) -> NDArray[np.float64]:
    """Apply a Gaussian blur, with zeros beyond the edges."""
    rows, columns = (
        np.exp(-0.5 * (np.subtract.outer(line, line) / sigma) ** 2)
        for line in map(np.arange, plane.shape)
    )
    return np.asarray(rows @ plane @ columns / (2 * np.pi * sigma**2))
