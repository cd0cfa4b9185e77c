"""Cleaned labels as they fall on the source's voxels, a plane at a time, so that no mask need be held whole."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby

import numpy as np

from pandfog.image.arrays import Bytes, Indices
from pandfog.image.grid import Grid
from pandfog.image.labels import CLEANED_LABELS
from pandfog.image.volume import Volume


class Masks:
    def __init__(self, labels: Bytes, grid: Grid, volume: Volume) -> None:
        self.labels, self.grid, self.volume = labels, grid, volume
        cells = grid.cells(volume)
        axes = volume.geometry.axial_axes
        order = np.argsort([axis for axis, _ in axes]).tolist()
        self._stored_labels = labels.transpose(order)
        self._stored_cells = [cells[a][:: -1 if axes[a][1] else 1] for a in order]

    def planes(
        self, values: Sequence[int], indices: Indices | slice = slice(None)
    ) -> Iterator[Bytes]:
        """In the source's order, with `values[label]` for each cleaned label. Planes that are equal are one array."""
        cells, rows, columns = self._stored_cells
        table, empty = (
            bytes(values).ljust(256, b"\0"),
            np.zeros((len(rows), len(columns)), np.uint8),
        )
        padded = np.zeros(
            np.add(self._stored_labels.shape[1:], 1), np.uint8
        )  # cell -1 finds this edge
        for cell, same in groupby(cells[indices]):
            plane = empty
            if cell >= 0 and (labels := self._stored_labels[cell]).any():
                padded[:-1, :-1] = np.frombuffer(
                    labels.tobytes().translate(table), np.uint8
                ).reshape(labels.shape)
                plane = padded.take(columns, axis=1).take(rows, axis=0)
            yield from (plane for _ in same)

    @cached_property
    def voxels_per_label(self) -> Indices:
        """For each plane in the source's order, how many of its voxels have each cleaned label."""
        cells, *in_plane = self._stored_cells
        count, *sizes = self._stored_labels.shape
        covered = np.outer(
            *(np.bincount(c[c >= 0], minlength=n) for c, n in zip(in_plane, sizes, strict=True))
        )
        by_cell = np.zeros((count + 1, CLEANED_LABELS), np.intp)  # cell -1 finds the last row
        for counts, labels in zip(by_cell, self._stored_labels, strict=False):
            inside = labels > 0
            counts[:] = np.bincount(labels[inside], covered[inside], minlength=CLEANED_LABELS)
        return by_cell[cells]
