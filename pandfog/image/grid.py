"""The network's grid, and how it lies on a volume."""

from collections.abc import Sequence
from typing import Self

import cc3d
import numpy as np
from PIL import Image
from pydantic import BaseModel

from pandfog.image.arrays import Bytes, Hounsfield, Indices, Mask
from pandfog.image.volume import Volume
from pandfog.inference.preprocessing import Preprocessing
from pandfog.inference.slab import slab_ranges

SAMPLE_SLICES = 12
TISSUE_HU = -400
BODY_BLOCK_MM = 10.0
BODY_MARGIN_MM = 10.0
SMALLEST_CHEST_MM = 150
SOLID_SHARE, WALL_SHARE = 0.78, 0.4
MAX_GRID_SIDE = 1024
THICKEST_GROUP_MM = 2.6
"""Of thin slices the network sees one in this distance, so at least two cut an opacity of 6 mm, wherever it lies."""


class Grid(BaseModel, frozen=True):
    """How the network's grid lies on a volume's axial view: a box around the body, resampled."""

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
    def fit(
        cls,
        volume: Volume,
        sample: Sequence[Hounsfield],
        settings: Preprocessing,
        *,
        every_slice: bool,
    ) -> Self:
        slices, rows, columns = volume.geometry.axial_shape
        step_mm, row_mm, column_mm = volume.geometry.axial_spacing_mm
        body = _body_blocks(sample, row_mm, column_mm)
        top, bottom = _extent(body.any(axis=1), rows, row_mm)
        left, right = _extent(body.any(axis=0), columns, column_mm)
        height, width = (
            _side(mm, settings) for mm in ((bottom - top) * row_mm, (right - left) * column_mm)
        )
        if settings.side:
            left, top, right, bottom, height, width = (
                0,
                0,
                columns,
                rows,
                settings.side,
                settings.side,
            )
        geometry = volume.geometry
        widest_mm = max(geometry.thickness_mm) if geometry.axial_axes[0][0] == 0 else step_mm
        group = max(
            averaged_slices(volume, settings),
            0 if every_slice else int(THICKEST_GROUP_MM / widest_mm),
        )
        near_enough = step_mm * group < 3 * settings.context_mm
        centre = (
            np.average(np.arange(body.shape[1]) + 0.5, weights=body.sum(axis=0))
            * columns
            / body.shape[1]
        )
        return cls(
            shape=(-(-slices // group), height, width),
            box=(left, top, right, bottom),
            group=group,
            context=max(1, round(settings.context_mm / (step_mm * group))) if near_enough else 0,
            spacing_mm=(
                step_mm * group,
                (bottom - top) * row_mm / height,
                (right - left) * column_mm / width,
            ),
            midline=(centre - left) * width / (right - left),
        )

    @property
    def slabs(self) -> int:
        return len(slab_ranges(self.shape[0]))

    def resample(self, planes: Sequence[Bytes]) -> Bytes:
        """One grid slice from the axial slices that are averaged."""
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

    def members(self, index: int, volume: Volume) -> range:
        """The axial slices that one grid slice stands for."""
        return range(
            index * self.group, min((index + 1) * self.group, volume.geometry.axial_shape[0])
        )

    def seen(self, index: int, volume: Volume, settings: Preprocessing) -> range:
        """Those in their middle, which the network is given."""
        members, count = self.members(index, volume), averaged_slices(volume, settings)
        return members[max(0, len(members) - count) // 2 :][:count]

    def cells(self, volume: Volume) -> tuple[Indices, ...]:
        """For each axial slice, row and column, its index on the grid; -1 outside the box."""
        left, top, right, bottom = self.box
        slices, rows, columns = map(np.arange, volume.geometry.axial_shape)
        cells = [slices // self.group]
        for pixels, start, stop, size in (
            (rows, top, bottom, self.shape[1]),
            (columns, left, right, self.shape[2]),
        ):
            nearest = ((pixels - start + 0.5) * size / (stop - start)).astype(np.intp)
            cells.append(np.where((start <= pixels) & (pixels < stop), nearest, -1))
        return tuple(cells)

    def with_context(self, start: int, stop: int) -> Indices:
        """The grid slices that the network needs to label `start:stop`. Past the ends, the last slice repeats."""
        return np.clip(np.arange(start - self.context, stop + self.context), 0, self.shape[0] - 1)


def averaged_slices(volume: Volume, settings: Preprocessing) -> int:
    """Slices thinner than the network's pixels are averaged, this many to one."""
    return max(1, round(settings.pixel_mm / volume.geometry.axial_spacing_mm[0]))


def sample_indices(volume: Volume) -> list[int]:
    """The fixed sample of axial slices, from which all statistics of a scan are taken."""
    slices = volume.geometry.axial_shape[0]
    return sorted({int((i + 0.5) * slices / SAMPLE_SLICES) for i in range(SAMPLE_SLICES)})


def _body_blocks(sample: Sequence[Hounsfield], row_mm: float, column_mm: float) -> Indices:
    """For each centimetre block, how many sampled slices have solid tissue there."""
    rows, columns = sample[0].shape
    size = (
        max(1, round(columns * column_mm / BODY_BLOCK_MM)),
        max(1, round(rows * row_mm / BODY_BLOCK_MM)),
    )
    tissue = (Image.fromarray((hu > TISSUE_HU).view(np.uint8) * np.uint8(255)) for hu in sample)
    filled = np.array([np.asarray(t.resize(size, Image.Resampling.BOX)) for t in tissue]) / 255
    blocks: Indices = np.sum(filled > SOLID_SHARE, axis=0)
    # A body with air above and below it is whole, and what lies apart from it is the table.
    bodies = np.array([_largest_piece(plane > WALL_SHARE) for plane in filled])
    if any(_could_hold_lungs(body) and not body[[0, -1]].any() for body in bodies):
        blocks[~np.convolve(bodies.any(axis=(0, 2)), np.ones(3, bool), "same")] = 0
    # A close crop of the lungs has too little chest wall for it to mark their bounds.
    return blocks if _could_hold_lungs(blocks > 0) else np.ones_like(blocks)


def _largest_piece(blocks: Mask) -> Mask:
    pieces = cc3d.connected_components(blocks, connectivity=4)
    return np.asarray(blocks & (pieces == np.bincount(pieces[blocks], minlength=1).argmax()))


def _could_hold_lungs(blocks: Mask) -> bool:
    return all(blocks.any(axis=axis).sum() * BODY_BLOCK_MM >= SMALLEST_CHEST_MM for axis in (0, 1))


def _extent(occupied: Mask | np.bool_, pixels: int, pixel_mm: float) -> tuple[int, int]:
    found, margin = np.flatnonzero(occupied), BODY_MARGIN_MM / pixel_mm
    scale = pixels / occupied.size
    return max(0, round(found[0] * scale - margin)), min(
        pixels, round((found[-1] + 1) * scale + margin)
    )


def _side(length_mm: float, settings: Preprocessing) -> int:
    """The nearest size that the network takes. Pixels stretch a little to fit, so none is spent on padding."""
    multiples = round(min(length_mm / settings.pixel_mm, MAX_GRID_SIDE) / settings.side_multiple)
    return max(1, multiples) * settings.side_multiple
