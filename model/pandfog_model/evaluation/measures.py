"""Overlap counts between predicted and labelled masks, and the metrics computed from them.

Counts can be summed over slices and over scans.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray

from pandfog.image.arrays import Bytes, Indices, Mask
from pandfog.image.segments import LESION_KINDS
from pandfog_model.data.manifest import UNKNOWN_KIND, UNLABELLED

SURFACE_TOLERANCE_MM = 3.0
POSITIVE_SLICE_MM2 = 50
PARTS = (
    "lesion",
    "no_lesion",
    "lung",
    "outside",
    "clear",
    "involved",
    *(kind.key for kind in LESION_KINDS),
    "surface",
    "effusion",
    "lesion_in_effusion",
    "marked_slice",
    "unmarked_slice",
)

Counts = NDArray[np.float64]
"""Shape (..., len(PARTS), 3): each part's overlapping, predicted and labelled voxel counts."""


def count(
    lungs: Bytes,
    lesions: Bytes,
    lung_labels: Bytes | None,
    lesion_labels: Bytes | None,
    spacing_mm: Sequence[float],
) -> Counts:
    """Count the overlap of each of `PARTS`, on the slices that have labels for it.

    Args:
        lungs: The predicted lung mask. All masks are (slices, rows, columns), in axial order.
        lesions: The predicted lesion mask.
        lung_labels: The reference lung mask, if there is one.
        lesion_labels: The reference lesion mask, if there is one.
        spacing_mm: The voxel size along each axis, for the surface tolerance.
    """
    counts = np.zeros((len(PARTS), 3))

    def add(part: str, predicted: Mask, labelled: Mask) -> None:
        counts[:] += _counts(**{part: (predicted, labelled)})

    has_kinds = lesion_labels is not None and any(k.value in lesion_labels for k in LESION_KINDS)
    for z, (lung, lesion) in enumerate(zip(lungs > 0, lesions > 0, strict=True)):
        has_lung = lung_labels is not None and UNLABELLED not in lung_labels[z]
        if lung_labels is not None and has_lung:
            is_lung = lung_labels[z] > 0
            add("lung", lung, is_lung)
        if lesion_labels is None:
            continue
        is_lesion = lesion_labels[z] > 0
        add("lesion", lesion, is_lesion)
        add("no_lesion", ~lesion, ~is_lesion)
        if has_lung:
            add("outside", ~lung, ~(is_lung | is_lesion))
            add("clear", lung & ~lesion, is_lung & ~is_lesion)
            add("involved", lesion, is_lesion)
        if has_kinds and UNKNOWN_KIND not in lesion_labels[z]:
            for kind in LESION_KINDS:
                add(kind.key, lesions[z] == kind.value, lesion_labels[z] == kind.value)
    if lesion_labels is not None:
        predicted, labelled = _surface(lesions > 0), _surface(lesion_labels > 0)
        close = _near(predicted, labelled, spacing_mm) + _near(labelled, predicted, spacing_mm)
        counts[PARTS.index("surface")] = close / 2, predicted.sum(), labelled.sum()
    return counts


def count_effusion(effusion: Mask, lesions: Mask, labelled: Mask) -> Counts:
    """Count how much of a labelled effusion is found as effusion, and how much as lesion."""
    return _counts(effusion=(effusion, labelled), lesion_in_effusion=(lesions, labelled))


def count_slices(lesions: Mask, marked: Mask, spacing_mm: Sequence[float]) -> Counts:
    """Count the slices on which the model agrees with a radiologist that there is opacity."""
    area_mm2 = np.count_nonzero(lesions, axis=(1, 2)) * spacing_mm[1] * spacing_mm[2]
    found = area_mm2 >= POSITIVE_SLICE_MM2
    return _counts(marked_slice=(found, marked), unmarked_slice=(~found, ~marked))


def _counts(**pairs: tuple[Mask, Mask]) -> Counts:
    """The counts of some parts, each given as its predicted and its labelled mask."""
    counts = np.zeros((len(PARTS), 3))
    for part, (predicted, labelled) in pairs.items():
        masks = predicted & labelled, predicted, labelled
        counts[PARTS.index(part)] = list(map(np.count_nonzero, masks))
    return counts


def measures(counts: Counts) -> dict[str, NDArray[np.float64]]:
    """Compute the metrics in docs/training.md, in percent or percentage points.

    Dice is `200 * overlap / (predicted + labelled)`. Each metric has the leading shape of `counts`,
    and is NaN where the labels don't define it.
    """
    shared, predicted, labelled = (
        dict(zip(PARTS, part, strict=True)) for part in np.moveaxis(counts, (-1, -2), (0, 1))
    )
    with np.errstate(invalid="ignore", divide="ignore"):
        dice = {part: 200 * shared[part] / (predicted[part] + labelled[part]) for part in PARTS}
        found, true = (
            100 * side["involved"] / (side["involved"] + side["clear"])
            for side in (predicted, labelled)
        )
        has_lung = labelled["outside"] > 0
        has_kinds = labelled["ground_glass"] + labelled["consolidation"] > 0
        classes = np.array(
            [
                np.where(has_lung, dice["outside"], dice["no_lesion"]),
                dice["clear"],
                np.where(has_kinds, dice["ground_glass"], dice["lesion"]),
                dice["consolidation"],
            ]
        )
        return {
            "lesion_dice": dice["lesion"],
            "lung_dice": dice["lung"],
            **{
                f"{kind.key}_dice": np.where(labelled[kind.key] > 0, dice[kind.key], np.nan)
                for kind in LESION_KINDS
            },
            "surface_dice": dice["surface"],
            "sensitivity": 100 * shared["lesion"] / labelled["lesion"],
            "specificity": 100 * shared["no_lesion"] / labelled["no_lesion"],
            "f_score": np.nansum(classes, axis=0) / np.isfinite(classes).sum(axis=0),
            "involved_error": abs(np.nan_to_num(found) - true),
            "spread": abs(np.sqrt(np.nan_to_num(found)) - np.sqrt(true)),
            "effusion_dice": dice["effusion"],
            "effusion_as_lesion": 100 * shared["lesion_in_effusion"] / labelled["effusion"],
            "slice_sensitivity": 100 * shared["marked_slice"] / labelled["marked_slice"],
            "slice_specificity": 100 * shared["unmarked_slice"] / labelled["unmarked_slice"],
        }


def _surface(mask: Mask) -> Mask:
    """Return the voxels with a neighbour outside the mask. The scan's edges don't count."""
    padded, inner = np.pad(mask, 1, mode="edge"), mask.copy()
    for axis, shift in product(range(3), (0, 2)):
        inner &= padded[
            tuple(
                slice(shift, shift + n) if a == axis else slice(1, -1)
                for a, n in enumerate(mask.shape)
            )
        ]
    return mask & ~inner


def _near(these: Mask, those: Mask, spacing_mm: Sequence[float]) -> int:
    """Count the voxels of `these` that lie within the tolerance of a voxel of `those`."""
    reach = [int(SURFACE_TOLERANCE_MM / mm + 1e-6) for mm in spacing_mm]
    padded = np.ascontiguousarray(np.pad(those, [(r, r) for r in reach]))
    steps = np.array(list(product(*(range(-r, r + 1) for r in reach))))
    distance_mm = np.linalg.norm(steps * spacing_mm, axis=1)
    order = np.argsort(distance_mm)
    left: Indices = (np.argwhere(these) + reach) @ padded.strides
    for offset in steps[order[distance_mm[order] <= SURFACE_TOLERANCE_MM + 1e-6]] @ padded.strides:
        left = left[~padded.ravel()[left + offset]]
    return int(np.count_nonzero(these)) - len(left)
