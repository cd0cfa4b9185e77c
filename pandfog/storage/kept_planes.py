"""Decoded planes in a nameless temporary file, for work that reads a scan twice.

The densities can be read only once the lungs are known. Decoding again would add a fifth to a
scan's time, and holding the planes would double its memory.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from tempfile import TemporaryFile
from threading import Lock
from typing import IO

import numpy as np
from numpy.typing import ArrayLike

from pandfog.image.volume import Planes, Volume

KEPT_BYTES = 256 * 2**20
"""Further planes are decoded again, because the temporary folder may itself be in memory."""


@contextmanager
def keeping_planes(volume: Volume) -> Iterator[Volume]:
    """Yield the same scan, with each plane decoded only once while the block runs."""
    # An array needs no decoding, and a coronal or sagittal stack is held whole anyway.
    if isinstance(volume.planes, np.ndarray) or volume.geometry.axial_axes[0][0] != 0:
        yield volume
        return
    with TemporaryFile(buffering=0) as file:
        yield Volume(_KeptPlanes(volume.planes, file), volume.geometry, volume.source)


class _KeptPlanes:
    def __init__(self, planes: Planes, file: IO[bytes]) -> None:
        self._planes, self._file, self._lock = planes, file, Lock()
        self._kept: dict[int, tuple[int, tuple[int, ...], np.dtype]] = {}
        self._end = 0

    def __getitem__(self, index: int, /) -> ArrayLike:
        if index in self._kept:
            start, shape, dtype = self._kept[index]
            with self._lock:
                self._file.seek(start)
                content = self._file.read(shape[0] * shape[1] * dtype.itemsize)
            return np.frombuffer(content, dtype).reshape(shape)
        plane = np.ascontiguousarray(self._planes[index])
        with self._lock, suppress(OSError):  # On a full disk, the plane is not kept.
            start = self._file.seek(self._end)
            if start + plane.nbytes <= KEPT_BYTES and self._file.write(plane.data) == plane.nbytes:
                self._kept[index], self._end = (
                    (start, plane.shape, plane.dtype),
                    start + plane.nbytes,
                )
        return plane
