"""Clean-up in 3D: drop what is no part of the chest, and tell left from right."""

import cc3d
import numpy as np

from pandfog.image.arrays import Bytes, Indices, Mask, Slices, beside, rimmed
from pandfog.image.grid import Grid
from pandfog.image.segmentation import LABELS, Segmentation, look_up
from pandfog.image.segments import EFFUSION, LEFT_LUNG, LUNGS, RIGHT_LUNG, Origin, mask_names
from pandfog.image.volume import Geometry
from pandfog.inference.anatomy import Anatomy, Part, resize
from pandfog.inference.bundle import Manifest
from pandfog.inference.channels import MOST_LABELS, channels_by_mask
from pandfog.inference.preprocessing import Preprocessing
from pandfog.inference.slab import POSSIBLE
from pandfog.process.memory import give_memory_back

LEFT_BIT = MOST_LABELS
"""This is added to a network's label in the left lung and the left effusion."""
SMALLEST_SHARE = 0.03
"""A piece smaller than this share of the largest is bowel gas or an airway."""
OUTSIDE_SHARE = 0.25
"""A piece with more than this share of its outline in the open air is bedding or the table."""
CERTAIN_SHARE = 0.4
"""A piece with this share of the largest's size is a lung, even if the field of view cuts it."""
AIR_BELOW_HU, GAS_BELOW_HU = -600, -950
SURE, CLEAR_LUNG = 200, 1
PULL_TO_MIDLINE_PER_MM = 0.002
"""The dividing line's cost for straying from the body's centre. Crossing a lung cell costs 1."""
STEP_CELLS = 2
MANY_CELLS = 2**23
"""From here on, the freed temporary arrays would decide a process's peak memory."""


def to_segmentation(
    labels: Bytes,
    images: Slices,
    grid: Grid,
    geometry: Geometry,
    manifest: Manifest,
    anatomy: Anatomy | None,
) -> tuple[Segmentation, float]:
    """Turn a network's labels into a segmentation, in place.

    Only lungs, lesions and effusion are cleaned up, on cells of 2 x 2 pixels. A further segment
    whose parent is the lungs is cut to fit them.

    Returns:
        The segmentation, and the share of the lungs' outline that has no chest wall round it.
    """
    values, emptied = _label_tables(manifest)
    in_chest = (values[LUNGS] | values.get(EFFUSION, 0)) > 0
    if anatomy and not manifest.guided:
        _add_missed_lung(labels, images, anatomy, manifest.preprocessing)
    marked = np.empty(labels[:, ::2, ::2].shape, np.bool_)
    for plane, cells in zip(labels, marked, strict=True):
        cells[:] = _cells(look_up(in_chest, plane))
    if anatomy:
        marked &= _near_chest(anatomy, marked.shape)
    exposed_share = _keep_lung_pieces(marked, images, manifest.preprocessing)
    # A short scan has no anatomy, and its sides are told by the gap between the lungs.
    left = (
        (chance > 127 for chance in resize(anatomy.maps[Part.LEFT], marked.shape))
        if anatomy
        else left_side(marked, grid)
    )
    for plane, keep, is_left in zip(labels, marked, left, strict=True):
        if plane.any():
            np.copyto(plane, look_up(emptied, plane), where=_pixels(~keep))
            plane |= _pixels(is_left) * look_up(in_chest * LEFT_BIT, plane)
    origins: dict[str, Origin] = dict.fromkeys(values, "model")
    return Segmentation(labels, values, grid, geometry, manifest.segments, origins), exposed_share


def exposed_share_of(segmentation: Segmentation, images: Slices, settings: Preprocessing) -> float:
    """The share of the lungs' outline that has no chest wall round it, for masks from elsewhere."""
    lung = look_up(segmentation.values[LUNGS], segmentation.labels[:, ::2, ::2]) > 0
    return _keep_lung_pieces(lung, images, settings)


def _label_tables(manifest: Manifest) -> tuple[dict[str, Bytes], Bytes]:
    """For each mask, the value that each cleaned label stands for.

    Also returns what is left of each label without its lung, lesion and effusion.
    """
    groups = channels_by_mask(manifest.channels, manifest.segments)
    is_left, label = np.divmod(np.arange(LABELS), LEFT_BIT)
    in_lungs = label % (len(groups[0]) + 1) > 0
    values = {name: np.zeros(LABELS, np.uint8) for name in mask_names(manifest.segments)}
    values[LUNGS][in_lungs] = np.where(is_left, LEFT_LUNG.value, RIGHT_LUNG.value)[in_lungs]
    by_key = {segment.key: segment for segment in manifest.segments}
    emptied, place = label.copy(), 1
    for group in groups:
        digit = label // place % (len(group) + 1)
        for rank, index in enumerate(group, 1):
            channel = manifest.channels[index]
            for side, key in enumerate((channel.segment, channel.left or channel.segment)):
                if segment := by_key.get(key or ""):
                    marked = (digit == rank) & (is_left == side) & (in_lungs | (not segment.parent))
                    values[segment.mask][marked] = segment.value
        if place == 1 or manifest.channels[group[0]].displaces:
            emptied -= digit * place
        place *= len(group) + 1
    return values, emptied.astype(np.uint8)


def _add_missed_lung(
    labels: Bytes, images: Slices, anatomy: Anatomy, settings: Preprocessing
) -> None:
    """Mark, in place, what the anatomy is sure of and has the density of clear lung.

    A network without a guide can mistake lung with few vessels for bowel.
    """
    gas_grey, air_grey = settings.to_grey(np.array([GAS_BELOW_HU, AIR_BELOW_HU], np.int16))
    chances = resize(anatomy.maps[Part.LUNG], labels[:, ::2, ::2].shape)
    for plane, grey, chance in zip(labels, images, chances, strict=True):
        is_clear = (gas_grey <= grey) & (grey < air_grey)
        plane[_pixels(chance > SURE) & (plane == 0) & is_clear] = CLEAR_LUNG


def _near_chest(anatomy: Anatomy, shape: tuple[int, ...]) -> Mask:
    """Mark the cells within about two coarse voxels of what may be lung or effusion."""
    near = np.maximum(anatomy.maps[Part.LUNG], anatomy.maps[Part.EFFUSION]) >= POSSIBLE
    for axis in range(3):
        lines = np.moveaxis(near, axis, 0)
        lines[1:] |= lines[:-1]
        lines[:-1] |= lines[1:]
    return resize(near * np.uint8(255), shape) > 0


def _cells(plane: Bytes) -> Mask:
    return (plane[::2, ::2] | plane[1::2, ::2] | plane[::2, 1::2] | plane[1::2, 1::2]) > 0


def _pixels(cells: Mask) -> Mask:
    """Double a plane along both axes. Two equal bytes are one 16-bit number, which is quick."""
    return (cells * np.uint16(0x0101)).view(np.bool_).repeat(2, axis=0)


def _keep_lung_pieces(marked: Mask, images: Slices, settings: Preprocessing) -> float:
    """Unmark, in place, the connected pieces that are no lung.

    Returns the share of the others' outline that lies in the open air.
    """
    (air_grey,) = settings.to_grey(np.array([AIR_BELOW_HU], np.int16))
    if not marked.any():
        return 0.0
    # Numbering the pieces takes more memory than any other step, so it is done within their box.
    rows, columns = (np.flatnonzero(marked.any(axis=(0, other))) for other in (2, 1))
    box = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    if marked.size > MANY_CELLS:
        give_memory_back()
    pieces, count = cc3d.connected_components(
        marked[:, *box], connectivity=6, return_N=True, binary_image=True
    )
    size, outline, exposed = totals = np.zeros((3, count + 1), np.intp)
    for index in np.flatnonzero(marked.any(axis=(1, 2))).tolist():
        inside, air = rimmed(marked[index]), rimmed(images[index][::2, ::2] < air_grey, True)
        spaces = cc3d.connected_components(air & ~inside, connectivity=4)
        parts = marked[index], beside(~inside), beside(spaces == spaces[0, 0])
        for total, part in zip(totals, parts, strict=True):
            total += np.bincount(pieces[index][(marked[index] & part)[box]], minlength=count + 1)
    keep = (size > SMALLEST_SHARE * size.max()) & (exposed <= OUTSIDE_SHARE * outline)
    keep |= size > CERTAIN_SHARE * size.max()
    for plane, cells in zip(pieces, marked, strict=True):
        cells[box] = keep.take(plane)
    return float(exposed[keep].sum() / max(1, outline[keep].sum()))


def left_side(lung: Mask, grid: Grid) -> Mask:
    """Mark the cells of 2 x 2 pixels that lie to the left of a line between the lungs."""
    return np.arange(lung.shape[2]) > _dividing_line(lung, grid)[:, :, None]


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
