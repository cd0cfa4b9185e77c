"""Reasons for a reader to review an automatic result, with the slices to look at.

The masks are compared with the scan's own densities, and with the anatomy network's outline. The
work is done in cells of 4 x 4 pixels, in which most vessels average out.
"""

from collections.abc import Iterator
from itertools import batched
from math import prod
from typing import NamedTuple

import numpy as np
from PIL import Image
from pydantic import BaseModel

from pandfog.image.arrays import Bytes, Mask, Slices
from pandfog.image.segmentation import LABELS, Segmentation, look_up
from pandfog.image.segments import EFFUSION, LESIONS, LUNGS
from pandfog.inference.anatomy import Anatomy, Part, resize
from pandfog.inference.preprocessing import Preprocessing
from pandfog.inference.slab import GUIDE_STRIDE

FAINT_HU, DENSE_HU, HAZY_HU, AERATED_HU = -500, -550, -660, -830
USUAL_CLEAR_HU = (-935, -720)
"""The median density of clear lung lies in this range in the scans that the model learnt from."""
DENSE_SHARE, AERATED_SHARE, DISPUTED_SHARE, FLUID_SHARE = 0.07, 0.015, 0.02, 0.1
"""Each doubt is raised where its cells make up this share of the lungs.

Large vessels alone make 2 to 4 % of a clear lung's cells dense.
"""
UNMEASURED_FLUID_SHARE = 0.01
"""The same for fluid that only the anatomy shows. It is about 40 ml."""
DEPENDENT_SHARE, MOSTLY, BACK_CELLS = 0.005, 2 / 3, 4
"""The same for faint opacity in the last 20 mm of lung, if that is most of the opacity."""
DIFFUSE_HU, HEAVY_G = -640, 1300
"""Hazy lungs are surely diseased only beyond both this median density and this weight.

Breathing out makes lungs denser, but no heavier than their usual kilogram.
"""
GRAVE = 2.5
"""Where the masks are contradicted at this many times that share, there is no grade."""
SLICES_TO_LOOK_AT = 3
BLOCK_SLICES = 32


class Doubt(BaseModel, frozen=True):
    """One reason to review a result."""

    reason: str
    slices: tuple[int, ...]
    """The axial slices that show it best, counted from 1 at the head."""
    withholds_grade: bool = False

    def __str__(self) -> str:
        numbers = ", ".join(map(str, self.slices))
        plural = "s" * (len(self.slices) > 1)
        return f"Review this result. {self.reason} See slice{plural} {numbers}, from the head."


class Examination(NamedTuple):
    """What the densities and the anatomy say about a network's masks."""

    doubts: list[Doubt]
    of_breath: list[Doubt]
    """Those of the doubts that expiration could explain."""
    involved_share: float


def examine(
    segmentation: Segmentation, images: Slices, settings: Preprocessing, anatomy: Anatomy | None
) -> Examination:
    """List the doubts about a network's masks. `images` is the scan on their grid."""
    nothing = np.zeros(LABELS, np.uint8)
    tables = [255 * (segmentation.values.get(n, nothing) > 0) for n in (LUNGS, LESIONS, EFFUSION)]
    corners = (np.ascontiguousarray(block[:, ::2, ::2]) for block in _blocks(segmentation.labels))
    lung, lesion, effusion = np.concatenate(
        [[_reduced(look_up(t, block), GUIDE_STRIDE // 2) for t in tables] for block in corners], 1
    )
    grey = np.concatenate([_reduced(block, GUIDE_STRIDE) for block in _blocks(images)])
    hu = np.linspace(*settings.window_hu, 256).astype(np.int16)[grey]
    clear = (lung == 255) & (lesion == 0)
    lung_cells, doubts = np.count_nonzero(lung > 127), []

    def check(reason: str, cells: Mask, share: float, *, can_be_grave: bool = True) -> None:
        if (count := np.count_nonzero(cells)) > share * lung_cells:
            is_grave = can_be_grave and bool(count > GRAVE * share * lung_cells)
            slices = _worst_slices(cells, segmentation)
            doubts.append(Doubt(reason=reason, slices=slices, withholds_grade=is_grave))

    check("Dense lung is not marked as opacity.", clear & (hu > DENSE_HU), DENSE_SHARE)
    usual_hu = np.median(hu[clear]) if clear.any() else np.mean(USUAL_CLEAR_HU)
    if not USUAL_CLEAR_HU[0] <= usual_hu <= USUAL_CLEAR_HU[1]:
        cause = "emphysema" if usual_hu < USUAL_CLEAR_HU[0] else "expiration or diffuse disease"
        reason = (
            f"The unmarked lung measures {usual_hu:.0f} HU, unlike the scans that the model learnt "
            f"from. That may be {cause}."
        )
        check(reason, clear, 0.1, can_be_grave=bool(usual_hu > HAZY_HU))
    cell_ml = prod(segmentation.grid.spacing_mm) * GUIDE_STRIDE**2 / 1000
    weight_g = cell_ml * (lung_cells + hu[lung > 127].sum(dtype=np.int64) / 1000)
    is_diffuse = usual_hu > DIFFUSE_HU and weight_g > HEAVY_G
    of_breath = doubts.copy() if usual_hu > USUAL_CLEAR_HU[1] and not is_diffuse else []
    dark = (lesion == 255) & (hu < AERATED_HU)
    check("Lung that is marked as opacity is as dark as clear lung.", dark, AERATED_SHARE)
    marked = lesion > 127
    dependent = marked & (hu < FAINT_HU) & _along_the_back(lung > 127)
    if np.count_nonzero(dependent) > MOSTLY * np.count_nonzero(marked):
        reason = "Most of the opacity is faint and at the back. It may be dependent density."
        check(reason, dependent, DEPENDENT_SHARE, can_be_grave=False)
    fluid = "There is much pleural fluid. Airless lung beside it may be counted as fluid."
    check(fluid, effusion > 127, FLUID_SHARE, can_be_grave=False)
    if anatomy:
        expected = resize(anatomy.maps[Part.LUNG], lung.shape)
        disputed = ((expected > 200) & (lung == 0)) | ((expected < 55) & (lung == 255))
        check("The two networks disagree on what is lung.", disputed, DISPUTED_SHARE)
        if EFFUSION not in segmentation.values:
            seen = resize(anatomy.maps[Part.EFFUSION], lung.shape) > 127
            reason = "There seems to be pleural fluid, which may be counted as opacity."
            check(reason, seen, UNMEASURED_FLUID_SHARE, can_be_grave=False)
    return Examination(doubts, of_breath, np.count_nonzero(marked) / (int(lung_cells) or 1))


def _along_the_back(lung: Mask) -> Mask:
    """Mark the rearmost cells of lung in each column, where there are as many before them."""
    behind = lung[:, ::-1].cumsum(axis=1, dtype=np.int16)[:, ::-1]
    return lung & (behind <= BACK_CELLS) & (behind[:, :1] - behind >= BACK_CELLS)


def _blocks(slices: Slices) -> Iterator[Bytes]:
    return map(np.stack, batched(slices, BLOCK_SLICES, strict=False))


def _reduced(block: Bytes, factor: int) -> Bytes:
    """Average each slice over squares of this many pixels a side."""
    slices, rows, columns = block.shape
    cells = Image.fromarray(block.reshape(-1, columns)).reduce(factor)
    return np.asarray(cells).reshape(slices, rows // factor, -1)


def _worst_slices(cells: Mask, segmentation: Segmentation) -> tuple[int, ...]:
    """The slice with the most cells in each of a few bands, which hold equal numbers of them."""
    counts = np.count_nonzero(cells, axis=(1, 2))
    band_of = (counts.cumsum() - counts) * SLICES_TO_LOOK_AT // counts.sum()
    worst = {int(np.argmax(counts * (band_of == band))) for band in set(band_of[counts > 0])}
    total, group = segmentation.geometry.axial_shape[0], segmentation.grid.group
    return tuple(sorted(total - index * group for index in worst))
