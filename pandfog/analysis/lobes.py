"""Dividing the lungs into their five lobes."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np

from pandfog.analysis.fissure_lines import LungImages, moved_to_lines
from pandfog.image.arrays import Bytes, Floats, Indices
from pandfog.image.grid import Grid
from pandfog.image.lobes import LEFT_LOWER, LEFT_UPPER, RIGHT_LOWER, RIGHT_MIDDLE, RIGHT_UPPER
from pandfog.image.segmentation import Segmentation, look_up
from pandfog.image.segments import LEFT_LUNG, LOBES, LUNGS, RIGHT_LUNG
from pandfog.inference.bundle import Bundle
from pandfog.inference.fissures import estimate_fissures

SHORTEST_LUNGS_MM = 90


def _lobe_table() -> Bytes:
    """The lobe for each lung, and for either side of each of `FISSURES`, as bits of an index."""
    table = np.zeros((2, 2, 2, 4), np.uint8)
    for left_lower, right_lower, upper in product((0, 1), repeat=3):
        right = RIGHT_LOWER if right_lower else RIGHT_UPPER if upper else RIGHT_MIDDLE
        left = LEFT_LOWER if left_lower else LEFT_UPPER
        sides = [RIGHT_LUNG.value, LEFT_LUNG.value]
        table[left_lower, right_lower, upper, sides] = right.value, left.value
    return table.ravel()


LOBE_TABLE = _lobe_table()


@dataclass(frozen=True)
class Fissures:
    """The surfaces of a scan's fissures, in the cells of the network's grid."""

    surfaces: list[Floats]

    @classmethod
    def estimate(cls, lungs: Bytes, grid: Grid, images: Bytes, bundle: Bundle) -> Self:
        """Estimate the fissures from the lungs' shape, and move them to where the scan shows them.

        `lungs` and `images` are on the network's grid.
        """
        scan = LungImages(images, lungs, grid, bundle.manifest.preprocessing)
        return cls(moved_to_lines(estimate_fissures(lungs, bundle), scan))

    def planes(self, lungs: Iterator[Bytes], cells: tuple[Indices, ...]) -> Iterator[Bytes]:
        """Yield the lobes of each axial plane of a lung mask.

        `cells` holds the grid's cell for each slice, row and column of that mask.
        """
        slices, rows, columns = cells
        horizontal, *oblique = self.surfaces
        horizontal, back = horizontal[np.ix_(rows, columns)], np.float32(rows[:, None] + 0.5)
        for z, plane in zip(slices.tolist(), lungs, strict=True):
            index = plane
            if plane.any():
                beyond = horizontal < z + 0.5, *(surface[z, columns] < back for surface in oblique)
                for bit, marked in enumerate(beyond, 2):
                    index = index + marked.view(np.uint8) * np.uint8(1 << bit)
            yield look_up(LOBE_TABLE, index)


def is_long_enough(segmentation: Segmentation) -> bool:
    """Whether enough slices hold lung for its shape to tell the lobes."""
    slices = np.count_nonzero(segmentation.lung_cells.any(axis=0))
    return bool(slices * segmentation.grid.spacing_mm[0] >= SHORTEST_LUNGS_MM)


def with_estimated_lobes(segmentation: Segmentation, images: Bytes, bundle: Bundle) -> Segmentation:
    """Add the lobes to a segmentation on the network's grid, whose labels are changed in place."""
    grid, lungs = segmentation.grid, look_up(segmentation.values[LUNGS], segmentation.labels)
    # The estimate starts from what the saved mask will hold, so that `measure` can repeat it.
    saved, geometry = lungs, segmentation.geometry
    for axis, (cells, voxels) in enumerate(
        zip(grid.cells(geometry), grid.middle_voxels(geometry), strict=True)
    ):
        if (cells[voxels] != np.arange(len(voxels))).any():  # the source is coarser than the grid
            saved = saved.take(cells[voxels], axis)
    fissures = Fissures.estimate(saved, grid, images, bundle)
    planes = fissures.planes(iter(lungs), tuple(map(np.arange, grid.shape)))
    return segmentation.adding_mask(LOBES, planes, "model")
