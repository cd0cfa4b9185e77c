"""All masks of a scan on its own voxels, in about a megabyte: a deflated plane for each slice."""

import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, pairwise
from typing import Self

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray
from PIL import Image

from pandfog.errors import StoreError
from pandfog.image.arrays import Bytes, Indices
from pandfog.image.grid import Grid
from pandfog.image.segmentation import Segmentation
from pandfog.image.segments import Origin, Segment
from pandfog.image.volume import Geometry

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class PackedMasks:
    """A segmentation's labels within a box of the axial view. Nothing is marked outside that.

    Attributes:
        planes: the deflated labels of each axial slice.
        counts: for each slice, how many voxels have each label.
        values: for each mask, its value for each label.
        grid: the box, whose cells are the scan's voxels.
        geometry: the geometry of the scan.
    """

    planes: tuple[bytes, ...]
    counts: Indices
    values: Mapping[str, Bytes]
    grid: Grid
    geometry: Geometry

    @classmethod
    def of(cls, segmentation: Segmentation, box: tuple[int, int, int, int]) -> Self:
        """Pack a segmentation that lies within `box`, which is given as a grid's is."""
        geometry, (left, top, right, bottom) = segmentation.geometry, box
        slices, rows, columns = segmentation.grid.cells(geometry)
        rows, columns, packed = rows[top:bottom], columns[left:right], []
        for cell, same in groupby(slices):
            plane = _packed(segmentation.labels[cell].take(columns, axis=1).take(rows, axis=0))
            packed += [plane for _ in same]
        planes, counts = zip(*packed, strict=True)
        return cls(planes, np.array(counts), segmentation.values, _grid(geometry, box), geometry)

    @classmethod
    def from_bytes(cls, content: bytes, geometry: Geometry) -> Self:
        """Read what `to_bytes` wrote. Raises `StoreError` if it is from a later release."""
        with np.load(io.BytesIO(content)) as arrays:
            if arrays["format_version"] != FORMAT_VERSION:
                raise StoreError("The masks were stored by a later release", "Upgrade PANDFOG.")
            joined, ends = arrays["planes"].tobytes(), arrays["ends"]
            values = dict(zip(arrays["masks"].tolist(), arrays["values"], strict=True))
            planes = tuple(joined[start:end] for start, end in pairwise([0, *ends]))
            grid = _grid(geometry, tuple(arrays["box"].tolist()))
            return cls(planes, arrays["counts"].astype(np.intp), values, grid, geometry)

    def to_bytes(self) -> bytes:
        np.savez(
            buffer := io.BytesIO(),
            format_version=FORMAT_VERSION,
            planes=np.frombuffer(b"".join(self.planes), np.uint8),
            ends=np.cumsum([len(plane) for plane in self.planes]),
            counts=self.counts.astype(np.int32),
            masks=list(self.values),
            values=list(self.values.values()),
            box=self.grid.box,
        )
        return buffer.getvalue()

    def labels(self, index: int) -> Bytes:
        """The labels of one axial slice, within the box."""
        plane = np.frombuffer(isal_zlib.decompress(self.planes[index]), np.uint8)
        return plane.reshape(self.grid.shape[1:])

    def cut(self, axis: int, index: int) -> Bytes:
        """The labels of a whole axial, coronal or sagittal plane."""
        (left, top, right, bottom), shape = self.grid.box, self.geometry.axial_shape
        plane = np.zeros(shape[:axis] + shape[axis + 1 :], np.uint8)
        if axis == 0:
            plane[top:bottom, left:right] = self.labels(index)
            return plane
        start, end, along = (
            (top, bottom, np.s_[left:right]) if axis == 1 else (left, right, np.s_[top:bottom])
        )
        outlined = np.flatnonzero(self.counts[:, 1:].any(axis=1)).tolist()
        for z in outlined if start <= index < end else ():
            plane[z, along] = self.labels(z).take(index - start, axis - 1)
        return plane

    def changed(self, planes: Iterable[tuple[int, Bytes]]) -> Self:
        """Return a copy with these slices' labels. It shares the other planes."""
        packed, counts = list(self.planes), self.counts.copy()
        for index, labels in planes:
            packed[index], counts[index] = _packed(labels)
        return replace(self, planes=tuple(packed), counts=counts)

    @cached_property
    def label_ml(self) -> NDArray[np.float64]:
        """The volume of each label. Where a coronal or sagittal stack is uneven, it is close."""
        geometry = self.geometry
        return np.asarray(
            geometry.axial_thickness_mm @ self.counts * geometry.pixel_area_mm2 / 1000
        )

    def segmentation(
        self, segments: Sequence[Segment], origins: Mapping[str, Origin]
    ) -> Segmentation:
        """Unpack the masks."""
        slices, *plane = self.grid.shape
        labels = np.fromiter(map(self.labels, range(slices)), (np.uint8, plane), slices)
        return Segmentation(labels, self.values, self.grid, self.geometry, segments, origins)


def _packed(labels: Bytes) -> tuple[bytes, list[int]]:
    """Deflate a plane, and count its labels. Pillow counts ten times as fast as NumPy."""
    return isal_zlib.compress(labels.tobytes(), 1), Image.fromarray(labels).histogram()


def _grid(geometry: Geometry, box: tuple[int, ...]) -> Grid:
    left, top, right, bottom = box
    shape = geometry.axial_shape[0], bottom - top, right - left
    cropped = {"shape": shape, "box": box, "midline": shape[2] / 2}
    return Grid.of_voxels(geometry).model_copy(update=cropped)
