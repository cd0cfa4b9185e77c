"""Clean-up in 3D: drop what is no part of a lung, and tell left from right."""

import cc3d
import numpy as np

from pandfog.image.arrays import Bytes, Indices, Mask, beside, inner, rimmed
from pandfog.image.grid import Grid
from pandfog.image.segmentation import LABELS, Segmentation, look_up
from pandfog.image.segments import LEFT_LUNG, LUNGS, RIGHT_LUNG, Origin, mask_names
from pandfog.image.volume import Geometry
from pandfog.inference.bundle import Manifest
from pandfog.inference.channels import CLEAR_LUNG, MOST_LABELS, channels_by_mask
from pandfog.inference.preprocessing import Preprocessing

LEFT_BIT = MOST_LABELS
"""This is added to a network's label in the left lung."""
SMALLEST_SHARE = 0.03
"""A piece smaller than this share of the largest is bowel gas or an airway."""
OUTSIDE_SHARE = 0.25
"""A piece with more than this share of its outline in the open air is bedding or the table."""
CERTAIN_SHARE = 0.4
"""A piece with this share of the largest's size is a lung, even if the field of view cuts it."""
AIR_BELOW_HU, GAS_BELOW_HU = -600, -950
GAS_SHARE = 0.7
"""An island in a slice with this share of pure gas is the stomach, an airway or a pneumothorax.

Lung has less, because it holds vessels.
"""
SOLID_ABOVE_HU, DIAPHRAGM_MM, SMALLEST_ORGAN_MM2 = -200, 7.0, 200
LARGEST_ORGAN_SHARE = 0.1
"""Organs are not removed if they exceed this share of the marked cells.

So much may be a lobe with a gap in its outline. It stays, and the gap withholds the grade.
"""
SMALLEST_GAP_MM2 = 120
"""A smaller patch of air between two stretches of lung may be a bronchus."""
PULL_TO_MIDLINE_PER_MM = 0.002
"""The dividing line's cost for straying from the body's centre. Crossing a lung cell costs 1."""
STEP_CELLS = 2


def to_segmentation(
    labels: Bytes, images: Bytes, grid: Grid, geometry: Geometry, manifest: Manifest
) -> tuple[Segmentation, float]:
    """Turn a network's labels into a segmentation, in place.

    Also returns the share of the lungs' outline that has no chest wall round it. Only the lungs and
    the lesions are cleaned up. A further segment whose parent is the lungs is cut to fit them.
    """
    groups = channels_by_mask(manifest.channels, manifest.segments)
    further_digits = None
    if len(groups) > 1:
        further_digits = labels - labels % np.uint8(len(groups[0]) + 1)
        labels -= further_digits
    exposed_share = clean(labels, images, grid, manifest.preprocessing)
    if further_digits is not None:
        labels += further_digits
    values = _mask_values(manifest, groups)
    origins: dict[str, Origin] = dict.fromkeys(values, "model")
    return Segmentation(labels, values, grid, geometry, manifest.segments, origins), exposed_share


def _mask_values(manifest: Manifest, groups: list[list[int]]) -> dict[str, Bytes]:
    """For each mask, the value that each cleaned label stands for."""
    is_left, rest = np.divmod(np.arange(LABELS), LEFT_BIT)
    in_lungs = rest % (len(groups[0]) + 1) > 0
    values = {name: np.zeros(LABELS, np.uint8) for name in mask_names(manifest.segments)}
    values[LUNGS][in_lungs] = np.where(is_left, LEFT_LUNG.value, RIGHT_LUNG.value)[in_lungs]
    by_key = {segment.key: segment for segment in manifest.segments}
    for group in groups:
        rest, digit = np.divmod(rest, len(group) + 1)
        for rank, index in enumerate(group, 1):
            if segment := by_key.get(manifest.channels[index].segment or ""):
                marked = (digit == rank) & (in_lungs if segment.parent else True)
                values[segment.mask][marked] = segment.value
    return values


def exposed_share_of(segmentation: Segmentation, images: Bytes, settings: Preprocessing) -> float:
    """The share of the lungs' outline that has no chest wall round it, for masks from elsewhere."""
    (air_grey,) = settings.to_grey(np.array([AIR_BELOW_HU], np.int16))
    lung = look_up(segmentation.values[LUNGS], segmentation.labels[:, ::2, ::2]) > 0
    return _lung_pieces(lung, images[:, ::2, ::2] < air_grey)[1]


def clean(labels: Bytes, images: Bytes, grid: Grid, settings: Preprocessing) -> float:
    """Clean up the labels of the lungs in place, and add `LEFT_BIT` in the left one.

    The work is done on cells of 2 x 2 pixels. Returns the share of the lungs' outline that has no
    chest wall round it.
    """
    marked = (
        labels[:, ::2, ::2] | labels[:, 1::2, ::2] | labels[:, ::2, 1::2] | labels[:, 1::2, 1::2]
    ) > 0
    air_grey, gas_grey, solid_grey = settings.to_grey(
        np.array([AIR_BELOW_HU, GAS_BELOW_HU, SOLID_ABOVE_HU], np.int16)
    )
    for index in np.flatnonzero(marked.any(axis=(1, 2))):
        _drop_gas(marked[index], images[index, ::2, ::2] < gas_grey)
    marked = _without_organs(marked, images[:, ::2, ::2] > solid_grey, grid)
    _fill_gaps(marked, labels, images, (gas_grey, air_grey), grid)
    lung, exposed_share = _lung_pieces(marked, images[:, ::2, ::2] < air_grey)
    columns = np.arange(lung.shape[2])
    for plane, keep, line in zip(labels, lung, _dividing_line(lung, grid), strict=True):
        plane *= _full_size(keep)
        plane |= (_full_size(columns > line[:, None]) & (plane > 0)) * np.uint8(LEFT_BIT)
    return exposed_share


def _full_size(cells: Mask) -> Mask:
    return cells.repeat(2, axis=1).repeat(2, axis=0)


def _drop_gas(marked: Mask, gas: Mask) -> None:
    """Unmark the islands of one slice that are mostly gas.

    This is done slice by slice, because in 3D the stomach touches the lung across a thin diaphragm.
    """
    islands = cc3d.connected_components(marked, connectivity=4)
    core = inner(marked)
    sizes = np.bincount(islands[core], minlength=islands.max() + 1)
    gas_sizes = np.bincount(islands[core & gas], minlength=len(sizes))
    marked &= (gas_sizes <= GAS_SHARE * sizes).take(islands)


def _without_organs(marked: Mask, solid: Mask, grid: Grid) -> Mask:
    """Return the marked cells without abdominal organs that were taken for airless lung.

    In one slice, the liver can look like an airless lobe. But a lobe has lung right above it, while
    the liver has its own unmarked dome. So an airless island is removed if most of it lies under
    lung, with a stretch of other tissue between.
    """
    step_mm, row_mm, column_mm = grid.spacing_mm
    smallest = SMALLEST_ORGAN_MM2 / (4 * row_mm * column_mm)
    kept, since_lung_mm = marked.copy(), np.full(marked.shape[1:], -np.inf, np.float32)
    for plane, is_solid in zip(kept[::-1], solid[::-1], strict=True):
        airless = plane & is_solid
        buried = airless & (since_lung_mm >= DIAPHRAGM_MM)
        if np.count_nonzero(buried) > smallest / 2:
            islands = cc3d.connected_components(airless, connectivity=4)
            sizes = np.bincount(islands[airless])
            buried_sizes = np.bincount(islands[buried], minlength=len(sizes))
            plane &= ~((sizes > smallest) & (2 * buried_sizes > sizes)).take(islands)
        since_lung_mm = np.where(plane, 0, since_lung_mm + step_mm)
    return (
        kept
        if np.count_nonzero(kept) >= (1 - LARGEST_ORGAN_SHARE) * np.count_nonzero(marked)
        else marked
    )


def _fill_gaps(
    marked: Mask, labels: Bytes, images: Bytes, lung_grey: tuple[int, int], grid: Grid
) -> None:
    """Mark, in place, patches that have the density of lung and lung both above and below them.

    The network can mistake lung with few vessels for bowel.
    """
    smallest = SMALLEST_GAP_MM2 / (4 * grid.spacing_mm[1] * grid.spacing_mm[2])
    first = marked.argmax(axis=0)
    last = (len(marked) - 1 - marked[::-1].argmax(axis=0)) * marked.any(axis=0)
    for index, (plane, grey) in enumerate(zip(marked, images[:, ::2, ::2], strict=True)):
        gaps = (
            ~plane
            & (first < index)
            & (index < last)
            & (lung_grey[0] <= grey)
            & (grey < lung_grey[1])
        )
        core = inner(gaps)
        if np.count_nonzero(core) > smallest / 2:
            islands = cc3d.connected_components(gaps, connectivity=4)
            sizes = np.bincount(islands[core], minlength=islands.max() + 1)
            found = (sizes > smallest / 2).take(islands)
            # One cell more takes in the vessels and the half-marked cells, but not the chest wall.
            near = beside(rimmed(found))
            found |= near & (plane | inner(plane | near))
            plane |= found
            np.maximum(labels[index], _full_size(found) * np.uint8(CLEAR_LUNG), out=labels[index])


def _lung_pieces(marked: Mask, air: Mask) -> tuple[Mask, float]:
    """Return the connected pieces that are lung, and the share of their outline in the open air."""
    pieces, count = cc3d.connected_components(
        marked, connectivity=6, return_N=True, binary_image=True
    )
    size, outline, exposed = totals = np.zeros((3, count + 1), np.intp)
    for index in np.flatnonzero(marked.any(axis=(1, 2))):
        inside = rimmed(marked[index])
        spaces = cc3d.connected_components(rimmed(air[index], True) & ~inside, connectivity=4)
        parts = marked[index], beside(~inside), beside(spaces == spaces[0, 0])
        for total, part in zip(totals, parts, strict=True):
            total += np.bincount(pieces[index][marked[index] & part], minlength=count + 1)
    keep = (size > SMALLEST_SHARE * size.max()) & (exposed <= OUTSIDE_SHARE * outline)
    keep |= size > CERTAIN_SHARE * size.max()
    exposed_share = float(exposed[keep].sum() / max(1, outline[keep].sum()))
    return np.stack([keep.take(plane) for plane in pieces]), exposed_share


def _dividing_line(lung: Mask, grid: Grid) -> Indices:
    """For each slice and row, the column of the cheapest path from breastbone to spine.

    The path goes round lung where it can, so it follows a shifted mediastinum, and cuts lungs that
    touch at their narrowest.
    """
    slices, rows, columns = lung.shape
    off_centre_mm = abs(2 * np.arange(columns) + 1 - grid.midline) * grid.spacing_mm[2]
    pull = (PULL_TO_MIDLINE_PER_MM * off_centre_mm).astype(np.float32)
    line = np.empty((slices, rows), np.intp)
    moves = np.arange(-STEP_CELLS, STEP_CELLS + 1)
    for start in range(0, slices, 256):
        block = lung[start : start + 256]
        total = np.full((rows, len(block), columns + 2 * STEP_CELLS), np.inf, np.float32)
        reached = np.zeros((len(block), columns), np.float32)
        for row in range(rows):
            total[row, :, STEP_CELLS:-STEP_CELLS] = reached + block[:, row] + pull
            reached = np.minimum.reduce(
                [total[row, :, STEP_CELLS + m :][:, :columns] for m in moves]
            )
        column = total[-1].argmin(axis=1)
        for row in reversed(range(rows)):
            costs = np.take_along_axis(total[row], column[:, None] + moves, axis=1)
            column += moves[costs.argmin(axis=1)]
            line[start : start + 256, row] = column - STEP_CELLS
    return line
