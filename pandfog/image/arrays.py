"""Names for the kinds of array, and the edges of a mask."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Hounsfield = NDArray[np.int16]
Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]


class Slices(Protocol):
    """A block that is read a slice at a time, and so need not be in memory. An array is one."""

    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Bytes]: ...
    def __getitem__(self, index: int, /) -> Bytes: ...


def whole(slices: Slices) -> Bytes:
    """Return the block as one array."""
    if isinstance(slices, np.ndarray):
        return slices
    return np.fromiter(slices, (np.uint8, slices[0].shape), len(slices))


def beside(padded: Mask) -> Mask:
    """Mark the pixels that have a marked neighbour, in a plane that `rimmed` has padded."""
    return padded[:-2, 1:-1] | padded[2:, 1:-1] | padded[1:-1, :-2] | padded[1:-1, 2:]


def inner(region: Mask) -> Mask:
    """Return a region without its outline."""
    return region & ~beside(~rimmed(region))


def rimmed(plane: Mask, value: bool = False) -> Mask:
    """Pad a plane by one pixel. `np.pad` takes five times as long on so small an array."""
    padded = np.full((plane.shape[0] + 2, plane.shape[1] + 2), value)
    padded[1:-1, 1:-1] = plane
    return padded
