"""Slabs: the runs of slices that are the unit of work for inference."""

from dataclasses import dataclass

from pandfog.image.arrays import Bytes

SLAB_SLICES = 16
GUIDE_STRIDE = 4
"""The guide has one value for this many pixels along each side of a slice."""


@dataclass(frozen=True)
class Slab:
    """Windowed slices on the network's grid, with `context` more at each end.

    A slab holds all that is needed to label it. Its `guide` has the anatomy network's lung and
    effusion for each labelled slice, as (slices, 2, rows, columns) in 0..255.
    """

    slices: Bytes
    context: int
    guide: Bytes | None = None

    def __len__(self) -> int:
        return len(self.slices) - 2 * self.context


def slab_ranges(slices: int) -> list[range]:
    """The grid slices that each slab of a scan labels."""
    return [
        range(start, min(start + SLAB_SLICES, slices)) for start in range(0, slices, SLAB_SLICES)
    ]
