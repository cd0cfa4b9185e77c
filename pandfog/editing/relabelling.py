"""Applying an edit, so that the masks still fit each other.

A lesion lies in a lung, the lobes make up the lungs, and effusion is neither.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from pandfog.editing.edits import CLEAR, NOTHING, Region, Stroke
from pandfog.editing.packed_masks import PackedMasks
from pandfog.editing.shapes import region_planes, stroke_planes
from pandfog.errors import EditError
from pandfog.image.arrays import Bytes, Mask
from pandfog.image.lobes import FIVE_LOBES
from pandfog.image.segmentation import LABELS, look_up
from pandfog.image.segments import EFFUSION, LESIONS, LOBES, LUNGS, Segment
from pandfog.image.volume import Volume

Voxel = dict[str, int]
"""One voxel's value in each mask."""


def targets(masks: PackedMasks, segments: Sequence[Segment]) -> dict[str, str]:
    """What an edit can turn voxels into: each key, with its name."""
    lobes = {lobe.key: f"{lobe.name} lobe" for lobe in FIVE_LOBES if LOBES in masks.values}
    named = {segment.key: segment.name for segment in segments}
    return named | lobes | {CLEAR: "No lesion", NOTHING: "Not outlined"}


def edited(
    masks: PackedMasks, edit: Region | Stroke, segments: Sequence[Segment], volume: Volume
) -> PackedMasks:
    """Return the masks after an edit.

    Raises:
        EditError: if the edit names no target of these masks, or no region.
    """
    if edit.to not in targets(masks, segments):
        known = ", ".join(targets(masks, segments))
        raise EditError(f"This result has no {edit.to}", f"Choose one of {known}.")
    names, labels = list(masks.values), dict[tuple[int, ...], int]()
    rows = np.transpose(list(masks.values.values()))
    used = masks.counts.any(axis=0)
    free = [label for label in range(LABELS - 1, 0, -1) if not used[label]]
    for label in (*np.flatnonzero(used).tolist(), 0):
        labels[tuple(rows[label].tolist())] = label

    def label_of(voxel: Voxel) -> int:
        if (row := tuple(voxel[name] for name in names)) not in labels:
            if not free:
                raise EditError("The masks would overlap in too many ways", "Undo some edits.")
            labels[row] = free.pop()
            rows[labels[row]] = row
        return labels[row]

    def planes() -> Iterator[tuple[int, Bytes]]:
        for z, reached in (
            region_planes(edit, masks)
            if isinstance(edit, Region)
            else stroke_planes(edit, masks, volume)
        ):
            plane, table = masks.labels(z).copy(), np.arange(LABELS, dtype=np.uint8)
            before = plane[reached]
            for label in np.flatnonzero(np.bincount(before)).tolist():
                voxel = _relabelled(
                    dict(zip(names, rows[label].tolist(), strict=True)), edit.to, segments
                )
                table[label] = label_of(_in_a_lung(voxel, masks, z, reached, segments))
            plane[reached] = look_up(table, before)
            yield z, plane

    changed = masks.changed(planes())
    return replace(changed, values=dict(zip(names, rows.T.copy(), strict=True)))


def _relabelled(voxel: Voxel, to: str, segments: Sequence[Segment]) -> Voxel:
    """Give a voxel its target, and take from it what can't go with that."""
    if to == NOTHING:
        return dict.fromkeys(voxel, 0)
    if to == CLEAR:
        return voxel | {LESIONS: 0}
    for lobe in FIVE_LOBES:
        if lobe.key == to:
            return voxel | {LUNGS: lobe.lung.value, LOBES: lobe.value}
    (segment,) = (segment for segment in segments if segment.key == to)
    if segment.mask == EFFUSION:
        voxel = voxel | dict.fromkeys([LUNGS, LOBES, *(s.mask for s in segments if s.parent)], 0)
    elif segment.mask == LUNGS and voxel[LUNGS] != segment.value:
        voxel = voxel | {LOBES: 0}
    return voxel | {segment.mask: segment.value}


def _in_a_lung(
    voxel: Voxel, masks: PackedMasks, z: int, reached: Mask, segments: Sequence[Segment]
) -> Voxel:
    """Give a voxel that is to be lung the side and the lobe that it lacks: the nearest lung's."""
    values = masks.values
    if not (voxel[LUNGS] or any(s.parent and voxel[s.mask] == s.value for s in segments)):
        return voxel
    voxel = voxel | {EFFUSION: 0}
    if voxel[LUNGS] and (LOBES not in values or voxel[LOBES]):
        return voxel
    is_lung = values[LUNGS] == voxel[LUNGS] if voxel[LUNGS] else values[LUNGS] > 0
    slices = np.flatnonzero(masks.counts @ is_lung)
    if not len(slices):
        raise EditError("There is no such lung to join", "Paint with one of its lobes first.")
    plane = masks.labels(int(slices[abs(slices - z).argmin()]))
    lung, middle = np.argwhere(look_up(is_lung, plane)), np.argwhere(reached).mean(axis=0)
    nearest = plane[*lung[np.square((lung - middle) * masks.grid.spacing_mm[1:]).sum(1).argmin()]]
    return voxel | {name: int(values[name][nearest]) for name in (LUNGS, LOBES) if name in values}
