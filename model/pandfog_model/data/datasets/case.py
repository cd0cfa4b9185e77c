"""One scan of a public collection, and helpers that the collections' readers share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.filebasedimages import ImageFileError
from numpy.typing import NDArray

from pandfog.errors import SettingsError
from pandfog.image.arrays import Bytes
from pandfog.image.volume import Volume
from pandfog.scans.volume_files import DAMAGE
from pandfog.scans.volumes import read_volume_file
from pandfog_model.data.manifest import LabelledScan

UNREADABLE: tuple[Any, ...] = (*DAMAGE, ImageFileError)
RADIOPAEDIA_FIELD_MM = 430.7
RADIOPAEDIA_STEP_MM = {418: 1.0, 110: 2.0, 93: 4.0}
"""The slice spacing of a Radiopaedia volume, by its slice count. All others have 6 mm."""
EITHER_LUNG = {0: 0, 1: 1, 2: 1}


@dataclass(frozen=True)
class Case:
    """One scan of a collection. Its voxels are read only when `load` is called."""

    site: str
    patient: str | None
    """None where the collection does not say. Such a scan is only ever trained on."""
    name: str
    load: Callable[[], LabelledScan]


def stem(path: Path) -> str:
    """Return the file's name without any suffix, so that `a.nii.gz` gives `a`."""
    return path.name.partition(".")[0]


def niftis(folder: Path) -> list[Path]:
    """List the NIfTI files under a folder, except the hidden ones that macOS leaves in zips."""
    return sorted(
        p
        for p in folder.rglob("*")
        if p.is_file()
        and p.name.lower().endswith((".nii", ".nii.gz"))
        and not p.name.startswith(".")
    )


def stored(path: Path) -> NDArray[Any]:
    """Read voxels as (slices, rows, columns) in file order, ignoring the header's orientation."""
    try:
        return np.atleast_3d(np.asarray(nib.Nifti1Image.from_filename(path).dataobj)).T
    except UNREADABLE as error:
        raise SettingsError(
            f"{path} is missing, cut short or damaged", "Download it again."
        ) from error


def relabelled(values: NDArray[Any], labels: Mapping[int, int], source: object) -> Bytes:
    """Map a collection's label values to this project's, and reject any that are unknown."""
    if unknown := set(np.unique(values).tolist()) - set(labels):
        raise SettingsError(
            f"{source} holds the label {min(unknown):g}",
            f"This collection has only {sorted(labels)}.",
        )
    table = np.array([labels.get(value, 0) for value in range(max(labels) + 1)], np.uint8)
    return table[values.astype(np.intp)]


def on_grid_of(volume: Volume, mask: Path, labels: Mapping[int, int]) -> Bytes:
    """Read a mask in the axial order of `volume`, and map its values by `labels`.

    Published masks often have wrong headers, so a mask with its image's shape is assumed to have
    the image's orientation too.
    """
    values = stored(mask)
    if values.shape != volume.geometry.shape:
        raise SettingsError(f"{mask} has another shape than its image", "Download both again.")
    return relabelled(volume.geometry.to_axial(values), labels, mask)


def with_masks(
    image: Path, lesion: Path, kinds: Mapping[int, int], lung: Path | None = None
) -> LabelledScan:
    """Read an image and its masks. `kinds` maps the lesion mask's values to this project's."""
    volume = read_volume_file(image)
    return LabelledScan(
        volume,
        on_grid_of(volume, lesion, kinds),
        on_grid_of(volume, lung, EITHER_LUNG) if lung else None,
    )


def upright(hu: NDArray[Any], pixel_mm: float, step_mm: float) -> Volume:
    """Make a volume from slices that are in axial order."""
    return Volume.from_array(hu.T, np.diag([-pixel_mm, -pixel_mm, step_mm, 1]))


def radiopaedia_volume(hu: NDArray[Any]) -> Volume:
    """Make a volume with a nominal spacing, because Radiopaedia's were made from pictures."""
    return upright(
        hu, RADIOPAEDIA_FIELD_MM / max(hu.shape[1:]), RADIOPAEDIA_STEP_MM.get(len(hu), 6.0)
    )


def radiopaedia_patient(slices: int) -> str:
    """Return a patient identifier for a Radiopaedia volume, from its slice count.

    Three collections hold the same volumes under different names, and two patients have two volumes
    each. The slice count is all that the copies have in common. It groups every true pair, and also
    merges a few different patients.
    """
    return f"slices-{39 if slices == 418 else slices}"
