"""Which voxels an edit reaches. Each function yields a slice's index with a mask of its box."""

from collections.abc import Iterator
from itertools import pairwise

import cc3d
import numpy as np
from PIL import Image, ImageDraw

from pandfog.editing.edits import CLEAR, Point, Region, Stroke
from pandfog.editing.packed_masks import PackedMasks
from pandfog.errors import EditError
from pandfog.image.arrays import Mask
from pandfog.image.lobes import FIVE_LOBES
from pandfog.image.segmentation import look_up
from pandfog.image.segments import LESIONS, LOBES, LUNGS
from pandfog.image.volume import Volume

LONGEST_STROKE_MM = 3000


def stroke_planes(stroke: Stroke, masks: PackedMasks, volume: Volume) -> Iterator[tuple[int, Mask]]:
    """Yield what a brush covers, within its range of HU and, if it asks for that, the lungs."""
    (left, top, right, bottom), spacing_mm = masks.grid.box, np.array(masks.grid.spacing_mm)
    path = np.subtract(stroke.path, (0, top, left))
    dabs = [path[:1]]
    lengths_mm = np.linalg.norm(np.diff(path, axis=0) * spacing_mm, axis=1)
    if lengths_mm.sum() > LONGEST_STROKE_MM:
        raise EditError("The stroke is over 3 m long", "Paint it in parts.")
    step_mm = max(stroke.radius_mm / 4, spacing_mm.min() / 2)
    for (start, end), length_mm in zip(pairwise(path), lengths_mm, strict=True):
        dabs.append(np.linspace(start, end, int(length_mm / step_mm) + 2)[1:])
    centres, lungs = np.concatenate(dabs), masks.values[LUNGS]
    sides = {lobe.key: lobe.lung.value for lobe in FIVE_LOBES}
    is_allowed = lungs == sides[stroke.to] if stroke.to in sides else lungs > 0
    for z in range(masks.grid.shape[0]):
        off_mm = abs(centres[:, 0] - z) * spacing_mm[0]
        touching = (off_mm < stroke.radius_mm) | (np.rint(centres[:, 0]) == z)
        if not touching.any():
            continue
        canvas = Image.new("1", (right - left, bottom - top))
        pen, radii_mm = ImageDraw.Draw(canvas), np.sqrt((stroke.radius_mm**2 - off_mm**2).clip(0))
        for centre, radius_mm in zip(centres[touching], radii_mm[touching], strict=True):
            reach = (radius_mm / spacing_mm[:0:-1] - 0.5).clip(0)
            corners = np.rint([centre[:0:-1] - reach, centre[:0:-1] + reach]).ravel().tolist()
            pen.ellipse(corners, True)
            pen.point(np.rint(centre[:0:-1]).tolist(), True)
        covered = np.asarray(canvas.convert("L")) > 0
        if stroke.hu:
            hu = volume.axial(z)[top:bottom, left:right]
            covered &= (stroke.hu[0] <= hu) & (hu <= stroke.hu[1])
        if stroke.within_lungs:
            covered &= look_up(is_allowed, masks.labels(z)) > 0
        yield z, covered


def region_planes(region: Region, masks: PackedMasks) -> Iterator[tuple[int, Mask]]:
    """Yield the voxels that share a face with the one at a point, or with those, and are alike.

    The region grows a slice at a time, because labelling a whole scan would take 300 MB.
    """
    first, row, column = _voxel(region.at, masks)
    label = int(masks.labels(first)[row, column])
    if region.to == CLEAR and not masks.values[LESIONS][label]:  # A near miss would clear a lobe.
        raise EditError("There is no lesion at that point", "Choose one in an outline.")
    alike = _alike(masks, label)
    shape = masks.grid.shape[1:]
    seed = np.zeros(shape, np.bool_)
    seed[row, column] = True
    found: dict[int, np.ndarray] = {}
    waiting = {first: np.packbits(seed)}

    def unpacked(bits: np.ndarray) -> Mask:
        return np.unpackbits(bits, count=seed.size).view(np.bool_).reshape(shape)

    while waiting:
        z = max(waiting, key=lambda index: index not in found)  # Slices are revisited in one go.
        seeds, known = waiting.pop(z), found.get(z, np.uint8(0))
        if not (seeds & ~known).any() or not masks.counts[z] @ alike:
            continue
        is_alike = look_up(alike, masks.labels(z)).view(np.bool_)
        rows, columns = (np.flatnonzero(is_alike.any(axis)) for axis in (1, 0))
        box = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        pieces = cc3d.connected_components(is_alike[box].copy(), connectivity=4)
        reached = np.zeros(pieces.max() + 1, np.bool_)
        reached[pieces[unpacked(seeds & ~known)[box]]] = True
        reached[0] = False
        if reached.any():
            plane = np.zeros(shape, np.bool_)
            plane[box] = reached.take(pieces)
            new = np.packbits(plane)
            found[z] = known | new
            for other in {max(z - 1, 0), min(z + 1, len(masks.planes) - 1)} - {z}:
                waiting[other] = waiting.get(other, np.uint8(0)) | new
    yield from ((z, unpacked(bits)) for z, bits in found.items())


def is_same_region(region: Region, first: PackedMasks, second: PackedMasks) -> bool:
    """Whether a click reaches the same voxels in both. Raises `EditError` if it misses in one."""
    ours, theirs = (
        {z: np.packbits(plane).tobytes() for z, plane in region_planes(region, masks)}
        for masks in (first, second)
    )
    return ours == theirs


def _voxel(point: Point, masks: PackedMasks) -> list[int]:
    left, top, *_ = masks.grid.box
    voxel = np.rint(np.subtract(point, (0, top, left))).astype(int)
    if (voxel < 0).any() or (voxel >= masks.grid.shape).any():
        raise EditError("That point is outside the body", "Choose one in an outline.")
    return [int(index) for index in voxel]


def _alike(masks: PackedMasks, label: int) -> Mask:
    """The labels that make one region with this one. Lesions of any kind do."""
    values = masks.values
    if values[LESIONS][label]:
        return np.asarray(values[LESIONS] > 0)
    further = [name for name in values if name not in (LUNGS, LOBES)]
    for name in (*further, LOBES, LUNGS):
        if name in values and values[name][label]:
            return np.asarray(values[name] == values[name][label])
    raise EditError("Nothing is outlined at that point", "Choose one in an outline.")
