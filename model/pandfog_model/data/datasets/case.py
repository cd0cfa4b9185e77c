"""One scan of a collection, and what the readers of several share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from numpy.typing import NDArray

from pandfog.errors import SettingsError
from pandfog.image.arrays import Bytes
from pandfog.image.volume import Volume
from pandfog.scans.nifti import DAMAGE, is_nifti, read_nifti
from pandfog_model.data.manifest import LabelledScan

RADIOPAEDIA_FIELD_MM = 430.7
RADIOPAEDIA_STEP_MM = {418: 1.0, 110: 2.0, 93: 4.0}
"""By a volume's number of slices. The others have 6 mm."""
EITHER_LUNG = {0: 0, 1: 1, 2: 1}


@dataclass(frozen=True)
class Case:
    site: str
    patient: str | None
    """None where the collection does not say. Such a scan is only ever trained on."""
    name: str
    load: Callable[[], LabelledScan]


def stem(path: Path) -> str:
    return path.name.partition(".")[0]


def niftis(folder: Path) -> list[Path]:
    """Less the hidden files that macOS leaves in zips."""
    return sorted(
        p for p in folder.rglob("*") if p.is_file() and is_nifti(p) and not p.name.startswith(".")
    )


def stored(path: Path) -> NDArray[Any]:
    """The voxels as (slices, rows, columns), in the file's own order, whatever its header says of their places."""
    try:
        return np.atleast_3d(np.asarray(nib.Nifti1Image.from_filename(path).dataobj)).T
    except DAMAGE as error:
        raise SettingsError(
            f"{path} is missing, cut short or damaged", "Download it again."
        ) from error


def relabelled(values: NDArray[Any], labels: Mapping[int, int], source: object) -> Bytes:
    if unknown := set(np.unique(values).tolist()) - set(labels):
        raise SettingsError(
            f"{source} holds the label {min(unknown):g}",
            f"This collection has only {sorted(labels)}.",
        )
    return np.array([labels.get(value, 0) for value in range(max(labels) + 1)], np.uint8)[
        values.astype(np.intp)
    ]


def on_grid_of(volume: Volume, mask: Path, labels: Mapping[int, int]) -> Bytes:
    """Published masks often have a careless header, so one of its image's shape is taken to lie as that does."""
    if (values := stored(mask)).shape != volume.geometry.shape:
        raise SettingsError(f"{mask} has another shape than its image", "Download both again.")
    return relabelled(volume.geometry.to_axial(values), labels, mask)


def with_masks(
    image: Path, lesion: Path, kinds: Mapping[int, int], lung: Path | None = None
) -> LabelledScan:
    volume = read_nifti(image)
    return LabelledScan(
        volume,
        on_grid_of(volume, lesion, kinds),
        on_grid_of(volume, lung, EITHER_LUNG) if lung else None,
    )


def upright(hu: NDArray[Any], pixel_mm: float, step_mm: float) -> Volume:
    """A volume from slices in axial order."""
    return Volume.from_array(hu.T, np.diag([-pixel_mm, -pixel_mm, step_mm, 1]))


def radiopaedia_volume(hu: NDArray[Any]) -> Volume:
    """These were made from pictures, so their spacing is nominal."""
    return upright(
        hu, RADIOPAEDIA_FIELD_MM / max(hu.shape[1:]), RADIOPAEDIA_STEP_MM.get(len(hu), 6.0)
    )


def radiopaedia_patient(slices: int) -> str:
    """Three collections hold the same volumes under other names, and two patients have two each.

    Only the number of slices is common to all copies. It joins every true pair, and a few patients besides.
    """
    return f"slices-{39 if slices == 418 else slices}"
