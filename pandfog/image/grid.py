"""The grid that labels are on, and how it lies on a scan."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from PIL import Image
from pydantic import BaseModel

from pandfog.image.arrays import Bytes, Indices
from pandfog.image.volume import Geometry


class Grid(BaseModel, frozen=True):
    """A box in a scan's axial view, resampled. For a network, it is a box around the body."""

    shape: tuple[int, int, int]
    box: tuple[int, int, int, int]
    """Left, top, right, bottom, in axial pixels."""
    group: int
    """How many axial slices one grid slice stands for."""
    context: int
    """How many grid slices away the context lies; 0 where the scan has none near enough."""
    spacing_mm: tuple[float, float, float]
    midline: float
    """The grid column of the body's centre."""

    @classmethod
    def of_voxels(cls, geometry: Geometry) -> Self:
        """The grid whose cells are the scan's own voxels."""
        _, rows, columns = geometry.axial_shape
        return cls(
            shape=geometry.axial_shape,
            box=(0, 0, columns, rows),
            group=1,
            context=0,
            spacing_mm=geometry.axial_spacing_mm,
            midline=columns / 2,
        )

    def resample(self, planes: Sequence[Bytes]) -> Bytes:
        """Resize axial slices to the grid, and average them into one grid slice."""
        size = self.shape[2], self.shape[1]
        resized = [
            np.asarray(Image.fromarray(p).resize(size, Image.Resampling.BILINEAR, self.box))
            for p in planes
        ]
        return (
            resized[0]
            if len(resized) == 1
            else np.rint(np.mean(resized, axis=0, dtype=np.float32)).astype(np.uint8)
        )

    def members(self, index: int, geometry: Geometry) -> range:
        """The axial slices that one grid slice stands for."""
        return range(index * self.group, min((index + 1) * self.group, geometry.axial_shape[0]))

    def cells(self, geometry: Geometry) -> tuple[Indices, ...]:
        """For each axial slice, row and column, its index on the grid; -1 outside the box."""
        left, top, right, bottom = self.box
        slices, rows, columns = map(np.arange, geometry.axial_shape)
        cells = [slices // self.group]
        for pixels, start, stop, size in (
            (rows, top, bottom, self.shape[1]),
            (columns, left, right, self.shape[2]),
        ):
            nearest = ((pixels - start + 0.5) * size / (stop - start)).astype(np.intp)
            cells.append(np.where((start <= pixels) & (pixels < stop), nearest, -1))
        return tuple(cells)

    def nearest_cells(self, geometry: Geometry) -> tuple[Indices, ...]:
        """As `cells`, but a row or column outside the box has the nearest cell."""
        return tuple(np.maximum.accumulate(cells).clip(0) for cells in self.cells(geometry))

    def middle_voxels(self, geometry: Geometry) -> tuple[Indices, ...]:
        """For each slice, row and column of the grid, the axial one that lies at its middle."""
        left, top, right, bottom = self.box
        spans = (0, self.shape[0] * self.group), (top, bottom), (left, right)
        return tuple(
            np.minimum(start + (np.arange(size) + 0.5) * (stop - start) / size, count - 1).astype(
                int
            )
            for (start, stop), size, count in zip(
                spans, self.shape, geometry.axial_shape, strict=True
            )
        )

    def with_context(self, start: int, stop: int) -> Indices:
        """The grid slices needed to label `start:stop`. Past either end, the end slice repeats."""
        return np.clip(np.arange(start - self.context, stop + self.context), 0, self.shape[0] - 1)
