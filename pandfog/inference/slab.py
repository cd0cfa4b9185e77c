"""The unit of work."""

from dataclasses import dataclass

from pandfog.image.arrays import Bytes

SLAB_SLICES = 16


@dataclass(frozen=True)
class Slab:
    """Windowed slices on the network's grid, with `context` more at each end. Nothing else is needed to label them."""

    slices: Bytes
    context: int

    def __len__(self) -> int:
        return len(self.slices) - 2 * self.context


def slab_ranges(slices: int) -> list[range]:
    return [
        range(start, min(start + SLAB_SLICES, slices)) for start in range(0, slices, SLAB_SLICES)
    ]
