"""Cleaned labels as they fall on the source's voxels, a plane at a time, so that no mask need be held whole."""

from collections.abc import Iterator, Sequence

import numpy as np

from pandfog.arrays import Bytes, Indices
from pandfog.grid import Grid
from pandfog.volume import Volume


class Masks:
    def __init__(self, labels: Bytes, grid: Grid, volume: Volume) -> None:
        self.labels, self.grid, self.volume = labels, grid, volume
        cells = grid.cells(volume)
        axes = volume.geometry.axial_axes
        order = np.argsort([axis for axis, _ in axes]).tolist()
        self._stored_labels = labels.transpose(order)
        self._stored_cells = [cells[a][:: -1 if axes[a][1] else 1] for a in order]

    def plane(self, index: int, values: Sequence[int]) -> Bytes:
        """One plane in the source's order, with `values[label]` for each cleaned label."""
        planes, rows, columns = self._stored_cells
        if planes[index] < 0 or not (plane := self._stored_labels[planes[index]]).any():
            return np.zeros((len(rows), len(columns)), np.uint8)
        padded = np.zeros((plane.shape[0] + 1, plane.shape[1] + 1), np.uint8)  # cell -1 finds this edge
        padded[:-1, :-1] = np.array(values, np.uint8).take(plane)
        return padded.take(columns, axis=1).take(rows, axis=0)

    def planes(self, values: Sequence[int]) -> Iterator[Bytes]:
        return (self.plane(index, values) for index in range(self.volume.geometry.shape[0]))

    def voxels_per_label(self, labels: int) -> Iterator[Indices]:
        """For each plane in the source's order, how many of its voxels have each label."""
        planes, *in_plane = self._stored_cells
        sizes = self._stored_labels.shape[1:]
        covered = np.outer(*(np.bincount(c[c >= 0], minlength=n) for c, n in zip(in_plane, sizes, strict=True)))
        for cell in planes:
            plane = self._stored_labels[cell]
            inside = (plane > 0) & (cell >= 0)
            yield np.bincount(plane[inside], covered[inside], minlength=labels).astype(np.intp)
