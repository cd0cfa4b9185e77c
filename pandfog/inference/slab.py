"""Slabs: the runs of slices that are the unit of work for inference."""

from dataclasses import dataclass

from pandfog.image.arrays import Bytes

SLAB_SLICES = 16


@dataclass(frozen=True)
class Slab:
    """Windowed slices on the network's grid, with `context` more at each end.

    A slab holds all that is needed to label it.
    """

    slices: Bytes
    context: int

    def __len__(self) -> int:
        return len(self.slices) - 2 * self.context


def slab_ranges(slices: int) -> list[range]:
    """The grid slices that each slab of a scan labels."""
    return [
        range(start, min(start + SLAB_SLICES, slices)) for start in range(0, slices, SLAB_SLICES)
    ]
