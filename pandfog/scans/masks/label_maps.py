"""Masks in volume files, on the scan's grid or on another."""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pandfog.errors import UnsuitableScanError
from pandfog.image.arrays import Bytes, Mask
from pandfog.image.volume import Geometry
from pandfog.scans.volumes import open_volume_file

OUTSIDE_SHARE = 0.02
"""A mask with more of its marked voxels outside the scan is not that scan's."""


class LabelMap:
    """An open mask file. `names` lists its segments, if it is one of 3D Slicer's."""

    def __init__(self, path: Path, scan: Geometry) -> None:
        self._path, self._scan = path, scan
        self._layout, self._geometry, self._voxels = open_volume_file(path)
        fields = self._layout.fields
        self._keys = [m[1] for key in fields if (m := re.fullmatch(r"(Segment\d+)_Name", key))]
        self.names: list[str] = [fields[f"{key}_Name"] for key in self._keys]

    def values(self, allowed: Collection[int]) -> Bytes:
        """The file's own values on the scan's voxels, in axial order."""

        def checked(layers: NDArray[Any]) -> NDArray[Any]:
            # Counting each label is ten times faster than `np.isin`.
            if sum(np.count_nonzero(layers == label) for label in allowed) < layers.size:
                unknown = np.setdiff1d(layers, list(allowed))[0]
                raise UnsuitableScanError(
                    f"{self._path} holds the label {unknown:g}",
                    f"Use only {', '.join(map(str, allowed))}.",
                )
            return layers[..., 0]

        if self._layout.layers > 1:
            raise UnsuitableScanError(
                f"{self._path} has several layers, and no name says what they are",
                "Name its segments, or export them as one label map.",
            )
        return self._placed(checked)

    def segment(self, index: int) -> Mask:
        """One named segment on the scan's voxels, in axial order."""
        fields, key = self._layout.fields, self._keys[index]
        # Before Slicer 4.11, each segment had a layer of its own.
        layer = str(fields.get(f"{key}_Layer", index % self._layout.layers))
        value = str(fields.get(f"{key}_LabelValue", 1))
        if not (layer.isdecimal() and value.isdecimal() and int(layer) < self._layout.layers):
            raise UnsuitableScanError(
                f"{self._path} does not say where {self.names[index]} is stored", "Save it again."
            )
        return self._placed(lambda layers: layers[..., int(layer)] == int(value)) > 0

    def _placed(self, pick: Callable[[NDArray[Any]], NDArray[Any]]) -> Bytes:
        stored = np.empty(self._geometry.shape, np.uint8)
        for index in range(len(stored)):
            stored[index] = pick(self._voxels.layers(index))
        return on_scan(stored, self._geometry, self._scan, self._path)


def on_scan(stored: Bytes, geometry: Geometry, scan: Geometry, path: Path) -> Bytes:
    """Return a mask in the scan's axial order, taking the nearest voxel if its grid is another.

    Raises:
        UnsuitableScanError: if the mask's geometry does not put it within the scan.
    """
    if geometry.same_voxels_as(scan):
        return np.ascontiguousarray(geometry.to_axial(stored))
    to_scan = np.linalg.inv(scan.affine) @ np.array(geometry.affine)
    step = max(1, round((np.count_nonzero(stored) / 1e5) ** (1 / 3)))
    marked = np.argwhere(stored[::step, ::step, ::step])[:, ::-1] * step
    places = marked @ to_scan[:3, :3].T + to_scan[:3, 3]
    outside = ((places < -1) | (places > scan.shape[::-1])).any(axis=1)
    if geometry.is_identity or outside.sum() > OUTSIDE_SHARE * len(outside):
        raise UnsuitableScanError(
            f"{path} is not on its image's grid, and its geometry does not put it in that image",
            "Give this scan's mask, saved with its spacing, origin and orientation.",
        )
    placed, to_mask = np.zeros(scan.shape, np.uint8), np.linalg.inv(to_scan)[2::-1]
    rows, columns = np.indices(scan.shape[1:], np.float32)
    in_plane = [across * columns + down * rows + 0.5 for across, down, _, _ in to_mask]
    for index, plane in enumerate(placed):
        cells = [
            np.floor(part + (up * index + shift)).astype(np.intp)
            for part, (_, _, up, shift) in zip(in_plane, to_mask, strict=True)
        ]
        inside = np.all([(c >= 0) & (c < n) for c, n in zip(cells, stored.shape, strict=True)], 0)
        plane[inside] = stored[tuple(c[inside] for c in cells)]
    return np.ascontiguousarray(scan.to_axial(placed))
