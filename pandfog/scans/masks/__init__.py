"""Masks that a user brings, put on the voxels of their scan."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pandfog.errors import UnsuitableScanError
from pandfog.image.arrays import Bytes
from pandfog.image.segment_names import UNSTATED, meaning_of, meanings_of
from pandfog.image.volume import Volume
from pandfog.scans import readable
from pandfog.scans.masks import dicom_seg, label_maps
from pandfog.scans.volume_files import format_of


@dataclass(frozen=True)
class Masks:
    """What one file holds.

    Attributes:
        by_name: each mask, in axial order.
        left_out: the names of the segments that are neither lung, lesion nor effusion.
    """

    by_name: dict[str, Bytes]
    left_out: list[str]


def read_mask(path: Path, scan: Volume, mask: str, allowed: Collection[int]) -> Bytes:
    """Read one mask, in axial order.

    Where a file names its segments, and any name is known, they are chosen by their names.
    Otherwise the file's values are the mask's.

    Args:
        path: a NIfTI, NRRD or MetaImage file, a `.seg.nrrd` or a DICOM SEG.
        scan: the scan that it outlines.
        mask: which mask is wanted, such as "lungs".
        allowed: the values that this mask may have.

    Raises:
        ScanError: if the file can't be read, is not this scan's or has other values.
    """
    with readable(path):
        if format_of(path.name):
            labels = label_maps.LabelMap(path, scan.geometry)
            if not any(meaning_of(name) for name in labels.names):
                return labels.values(allowed)
    found = read_segments(path, scan)
    masks = found.by_name
    if found.left_out:  # One of them may belong in this mask.
        raise UnsuitableScanError(
            f"It is not known whether {', '.join(found.left_out)} in {path} is of the {mask}",
            f"{NAMING} Or give the file as --seg, which leaves other segments out.",
        )
    if mask not in masks:
        raise UnsuitableScanError(
            f"{path} has no segment whose name says that it is of the {mask}", NAMING
        )
    return masks[mask]


NAMING = (
    "Name segments as 'right lung', 'left upper lobe', 'ground glass', 'consolidation' "
    "or 'pleural effusion'."
)


def read_segments(path: Path, scan: Volume) -> Masks:
    """Read all that is recognised in a DICOM SEG or a `.seg.nrrd`. Raises a `ScanError` if none."""
    with readable(path):
        is_volume = format_of(path.name)
        file = label_maps.LabelMap(path, scan.geometry) if is_volume else dicom_seg.Seg(path, scan)
        meanings = [meanings_of(name) for name in file.names]
        if not any(meanings):
            found = ", ".join(file.names) or "it has no names"
            raise UnsuitableScanError(f"No segment of {path} is recognised ({found})", NAMING)
        masks: dict[str, Bytes] = {}
        # Where two overlap, the more exact wins: a side over none, consolidation over the rest.
        ranked = sorted(
            (0 if m.value == UNSTATED else m.value, index, m)
            for index, each in enumerate(meanings)
            for m in each
        )
        for _, index, (name, value) in ranked:
            mask = masks.setdefault(name, np.zeros(scan.geometry.axial_shape, np.uint8))
            mask[file.segment(index)] = value
    return Masks(masks, [name for name, m in zip(file.names, meanings, strict=True) if not m])
