"""Joining the masks that a user gives with the model's estimates of the others."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from pandfog.analysis.cleanup import left_side
from pandfog.errors import UnsuitableScanError
from pandfog.image.arrays import Bytes, Mask
from pandfog.image.grid import Grid
from pandfog.image.lobes import LUNG_OF_LOBE
from pandfog.image.segment_names import UNSTATED
from pandfog.image.segmentation import Segmentation, look_up
from pandfog.image.segments import (
    CONSOLIDATION,
    CONSOLIDATION_HU,
    EFFUSION,
    EFFUSIONS,
    GROUND_GLASS,
    LEFT_LUNG,
    LESIONS,
    LOBES,
    LUNGS,
    RIGHT_LUNG,
    Origin,
)
from pandfog.image.volume import Volume
from pandfog.inference.anatomy import Anatomy, Part, resize

GIVEN_VALUES = {
    LUNGS: (0, 1, 2),
    EFFUSION: (0, 1, 2),
    LESIONS: (0, 1, 2, UNSTATED),
    LOBES: tuple(range(len(LUNG_OF_LOBE))),
}
CLEAR_BELOW_HU, MISPLACED_SHARE, STRAY_SHARE = -780, 0.5, 0.02
DENSE_HU, UNSEEN_SHARE = -300, 0.04
"""Lesions can't be estimated if this share of a given lung is dense, and no lung to the model."""


@dataclass
class Joined:
    """A user's masks with the estimated ones, and what was done to make them fit together."""

    segmentation: Segmentation
    notes: list[str]
    reasons: list[str]
    """Why there can be no grade."""


def join(
    given: Mapping[str, Bytes], estimated: Segmentation, volume: Volume, anatomy: Anatomy | None
) -> Joined:
    """Make one segmentation, in which no given voxel is lost and estimates give way.

    Args:
        given: the user's masks, in axial order. They are changed in place. Lobes stand in for
            missing lungs and tell their sides, but are not joined here.
        estimated: the model's masks.
        volume: the scan.
        anatomy: what the anatomy network found, which gives sides to masks without any.

    Raises:
        UnsuitableScanError: if the given masks contradict each other, or have their sides swapped.
    """
    geometry, notes, given = volume.geometry, list[str](), dict(given)
    if (lobes := given.pop(LOBES, None)) is not None:
        given[LUNGS] = _sided_by_lobes(given.get(LUNGS), lobes)
    masks = {
        name: np.ascontiguousarray(geometry.to_axial(estimated.mask(name).T))
        for name in estimated.values
        if name not in given
    } | given
    lungs, lesions = masks[LUNGS], masks[LESIONS]
    effusion = masks.get(EFFUSION, np.zeros_like(lungs))
    is_left = _sides(lungs, estimated.grid, volume, anatomy)
    for name in {LUNGS, EFFUSION} & set(given):
        if name != LUNGS or lobes is None:
            _unstate_sides(masks[name])
        _require_right_on_the_right(masks[name], name)
    had_no_sides = lungs.max() == UNSTATED
    if LUNGS in given and not lungs.any():
        raise UnsuitableScanError("The given lung mask is empty", "Give one that marks the lungs.")
    notes += _remarks_on(lesions, volume) if LESIONS in given else []
    reasons = _unseen_lung(lungs, estimated, volume) if LESIONS not in given else []
    added = 0
    for z, (lung, lesion, fluid) in enumerate(zip(lungs, lesions, effusion, strict=True)):
        claimed = ((lung > 0) & (LUNGS in given)) | ((lesion > 0) & (LESIONS in given))
        if EFFUSION in given and fluid[claimed].any():
            raise UnsuitableScanError(
                "The given effusion overlaps the given lungs or lesions", "Remove it from one."
            )
        fluid[claimed] = 0
        lung[fluid > 0] = 0
        outside = (lesion > 0) & (lung == 0)
        if LESIONS in given:
            lung[outside], added = UNSTATED, added + int(outside.sum())
        else:
            lesion[outside] = 0
        for sided in (lung, fluid):
            if (unstated := sided == UNSTATED).any():
                sided[unstated] = np.where(is_left(z), LEFT_LUNG.value, RIGHT_LUNG.value)[unstated]
    if LUNGS in given and had_no_sides:
        _join_a_stray_side(lungs)
    if added and LUNGS in given:
        added_ml = added * np.prod(geometry.spacing_mm) / 1000
        notes.append(
            f"{added_ml:.1f} ml of given lesion lie outside the given lungs, and count as lung."
        )
        if added > MISPLACED_SHARE * np.count_nonzero(lesions):
            reasons.append(
                "Most of the given lesions lie outside the given lungs, so one may be misplaced."
            )
    if _name_kinds(lesions, volume):
        notes.append(
            f"Lesions of unstated kind count as consolidation above {CONSOLIDATION_HU} HU."
        )
    segments = list(estimated.segments)
    segments += [segment for segment in EFFUSIONS if EFFUSION in masks and segment not in segments]
    for segment in segments:
        if segment.parent and segment.mask != LESIONS:
            masks[segment.mask][(masks[segment.mask] == segment.value) & (lungs == 0)] = 0
    origins: dict[str, Origin] = {name: "given" if name in given else "model" for name in masks}
    stored = {name: geometry.from_axial(mask).T for name, mask in masks.items()}
    return Joined(Segmentation.from_masks(stored, geometry, origins, segments), notes, reasons)


def _unstate_sides(mask: Bytes) -> None:
    """Mark a mask of only 0 and 1, in place, as not telling the sides apart."""
    if mask.max() == RIGHT_LUNG.value:
        mask *= np.uint8(UNSTATED)


def _join_a_stray_side(lungs: Bytes) -> None:
    """Undo, in place, the division of a single lung whose edge reaches over the midline."""
    (few, stray), (many, side) = sorted(
        (np.count_nonzero(lungs == s.value), s.value) for s in (RIGHT_LUNG, LEFT_LUNG)
    )
    if few < STRAY_SHARE * many:
        lungs[lungs == stray] = side


def _sided_by_lobes(lungs: Bytes | None, lobes: Bytes) -> Bytes:
    """The lungs that the lobes make up, or else the given lungs with the sides that they lack."""
    sides = look_up(LUNG_OF_LOBE, lobes)
    if lungs is None:
        return sides.copy()
    _unstate_sides(lungs)
    return np.where((lungs == UNSTATED) & (sides > 0), sides, lungs)


def _remarks_on(lesions: Bytes, volume: Volume) -> Iterator[str]:
    """Yield what suggests that a given lesion mask is not what the user meant to give."""
    if not lesions.any():
        yield "The given lesion mask is empty."
    elif lesions.max() == GROUND_GLASS.value:
        yield "All given lesions count as ground glass. The value 3 leaves their kind to density."
    slices = np.flatnonzero(lesions.any(axis=(1, 2)))
    sample = [volume.axial(z)[lesions[z] > 0] for z in slices[:: 1 + len(slices) // 8].tolist()]
    if sample and np.median(np.concatenate(sample)) < CLEAR_BELOW_HU:
        yield "The given lesions are mostly as dark as clear lung. Check that it is the right mask."


def _unseen_lung(lungs: Bytes, estimated: Segmentation, volume: Volume) -> list[str]:
    """Say so if much of the given lung is dense, and lies where the model looked for no lesion."""
    outlined = volume.geometry.to_axial(estimated.mask(LUNGS).T)
    unseen = sum(
        np.count_nonzero(extra & (volume.axial(z) > DENSE_HU))
        for z, lung in enumerate(lungs)
        if (extra := (lung > 0) & (outlined[z] == 0)).any()
    )
    share = int(unseen) / int(np.count_nonzero(lungs) or 1)
    reason = (
        f"{share:.0%} of the given lungs is dense tissue that the model does not take for lung, "
        "and so it is not counted as opacity. Give the lesions too."
    )
    return [reason] if share > UNSEEN_SHARE else []


def _sides(
    lungs: Bytes, grid: Grid, volume: Volume, anatomy: Anatomy | None
) -> Callable[[int], Mask]:
    """Return a function that marks the left lung's side of one axial slice."""
    slices, rows, columns = grid.nearest_cells(volume.geometry)
    if anatomy:
        left = resize(anatomy.maps[Part.LEFT], grid.shape) > 127
    else:
        planes = [
            grid.resample([255 * (plane > 0).view(np.uint8)]) for plane in lungs[:: grid.group]
        ]
        left = left_side(np.stack(planes)[:, ::2, ::2] > 127, grid).repeat(2, 1).repeat(2, 2)
    return lambda z: left[slices[z]][np.ix_(rows, columns)]


def _require_right_on_the_right(mask: Bytes, name: str) -> None:
    """Refuse a mask whose 1 lies to the left of its 2, as it does in some collections."""
    sample = mask[:, ::4]
    right, left = ((sample == side.value).sum(axis=(0, 1)) for side in (RIGHT_LUNG, LEFT_LUNG))
    columns = np.arange(len(right))
    if right.any() and left.any() and columns @ right / right.sum() > columns @ left / left.sum():
        raise UnsuitableScanError(
            f"By the scan's header, the {name} mask has right (1) and left (2) the wrong way round",
            "Swap its values, or give it only 0 and 1. If they are right, the header is mirrored.",
        )


def _name_kinds(lesions: Bytes, volume: Volume) -> bool:
    """Divide lesions of unstated kind by their density, in place. Says whether there were any."""
    slices = [z for z, plane in enumerate(lesions) if UNSTATED in plane]
    for z in slices:
        kinds = np.where(
            volume.axial(z) > CONSOLIDATION_HU, CONSOLIDATION.value, GROUND_GLASS.value
        )
        np.copyto(lesions[z], kinds, "unsafe", where=lesions[z] == UNSTATED)
    return bool(slices)
