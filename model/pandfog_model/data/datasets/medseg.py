"""MedSeg's two data sets, read from NIfTI files or from Kaggle's arrays.

One has 100 slices from SIRM, and the other nine volumes from Radiopaedia.
"""

import csv
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise, permutations
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from numpy.typing import NDArray

from pandfog.errors import SettingsError
from pandfog_model.data.datasets import case
from pandfog_model.data.manifest import LabelledScan

KINDS = {0: 0, 1: 1, 2: 2, 3: 0}
"""3 is pleural effusion, which is not lung."""
SIRM_SPACING_MM = (0.68, 5.0)
PATIENT_LIST, CASE_COLUMN, SLICE_COLUMN = (
    "Test-Images-Clinical-Details.csv",
    "SIRM Case",
    "Slice position in .nii.gz",
)
VOLUME_SLICES = (39, 39, 42, 42, 45, 45, 66, 93, 418)

Stack = tuple[NDArray[Any], NDArray[Any], NDArray[Any] | None]
"""Hounsfield units, lesions and lungs, in axial order."""


def cases(root: Path) -> Iterator[case.Case]:
    """Yield MedSeg's cases under `root`. Kaggle's copy is used only if the original is absent."""
    files = case.niftis(root)
    by_name = {case.stem(path): path for path in files} | {
        path.stem: path for path in root.rglob("*.npy")
    }
    by_folder = {(path.parent.name, case.stem(path)): path for path in files}

    def required(name: str) -> Path:
        if name not in by_name:
            raise SettingsError(f"MedSeg's {name} is not under {root}", "Download it too.")
        return by_name[name]

    if "tr_im" in by_name:
        lungs = by_name.get("tr_lungmasks_updated")
        yield from _slices(
            _from_nifti(by_name["tr_im"], required("tr_mask"), lungs), _patients(root)
        )
    elif "images_medseg" in by_name:
        yield from _slices(_from_arrays(by_name["images_medseg"], required("masks_medseg")), {})
    if volumes := {name: path for (folder, name), path in by_folder.items() if folder == "rp_im"}:
        for name, image in volumes.items():
            if not (lesion := by_folder.get(("rp_msk", name))):
                raise SettingsError(
                    f"{image} has no mask in rp_msk", "Unzip rp_msk.zip beside rp_im."
                )
            read = partial(_from_nifti, image, lesion, by_folder.get(("rp_lung_msk", name)))
            yield _volume(f"medseg-{name}", nib.Nifti1Image.from_filename(image).shape[2], read)
    elif "images_radiopedia" in by_name:
        stack = _from_arrays(by_name["images_radiopedia"], required("masks_radiopedia"))
        for number, (start, stop) in enumerate(pairwise(_volume_bounds(stack[0])), 1):
            yield _volume(f"kaggle-{number}", stop - start, partial(_part, stack, start, stop))


def _slices(stack: Stack, patients: dict[int, str]) -> Iterator[case.Case]:
    def load(index: int) -> LabelledScan:
        hu, lesion, lung = _part(stack, index, index + 1)
        return LabelledScan(case.upright(hu, *SIRM_SPACING_MM), lesion, lung)

    for index in range(len(stack[0])):
        yield case.Case("sirm", patients.get(index), f"sirm-{index:03}", partial(load, index))


def _volume(name: str, slices: int, read: Callable[[], Stack]) -> case.Case:
    def load() -> LabelledScan:
        hu, lesion, lung = read()
        return LabelledScan(case.radiopaedia_volume(hu), lesion, lung)

    return case.Case("radiopaedia", case.radiopaedia_patient(slices), name, load)


def _part(stack: Stack, start: int, stop: int) -> Stack:
    hu, lesion, lung = stack
    return hu[start:stop], lesion[start:stop], None if lung is None else lung[start:stop]


def _from_nifti(image: Path, lesion: Path, lung: Path | None) -> Stack:
    """Read slices that are stored upright. A volume that runs from head to feet is reversed."""
    hu, header = case.stored(image), nib.Nifti1Image.from_filename(image)
    order = -1 if image.parent.name == "rp_im" and header.affine[2, 2] < 0 else 1

    def mask(path: Path, labels: dict[int, int]) -> NDArray[Any]:
        values = case.stored(path)
        if values.shape != hu.shape:
            raise SettingsError(
                f"{path} has another shape than {image.name}", "Download both again."
            )
        return case.relabelled(values, labels, path)[::order]

    return hu[::order], mask(lesion, KINDS), mask(lung, case.EITHER_LUNG) if lung else None


def _from_arrays(images: Path, masks: Path) -> Stack:
    """Read Kaggle's arrays, whose orientation must be guessed because they have no header.

    The masks' channels are ground glass, consolidation, other lung and background.
    """
    try:
        hu, classes = np.load(images, mmap_mode="r")[..., 0], np.load(masks, mmap_mode="r")
    except (ValueError, EOFError, IndexError) as error:
        raise SettingsError(
            f"{images} or {masks.name} is damaged", "Download both again."
        ) from error
    if classes.shape != (*hu.shape, 4):
        raise SettingsError(
            f"{masks} is not four channels on the grid of {images.name}", "Download both again."
        )
    best = np.stack([plane.argmax(axis=-1).astype(np.uint8) for plane in classes])
    lesion, lung = np.array([1, 2, 0, 0], np.uint8)[best], (best < 3).astype(np.uint8)
    usual = lung.mean(axis=0)
    # The lungs mirror each other left to right, so symmetry from top to bottom means a transpose.
    if abs(usual - usual[::-1]).sum() < abs(usual - usual[:, ::-1]).sum():
        return hu.transpose(0, 2, 1), lesion.transpose(0, 2, 1), lung.transpose(0, 2, 1)
    return hu, lesion, lung


def _volume_bounds(hu: NDArray[Any]) -> list[int]:
    """Return the slice indices at which Kaggle's array divides into its nine volumes.

    Their lengths are known but their order is not. The order chosen is the one whose cuts fall on
    the largest changes between neighbouring slices.
    """
    if len(hu) != sum(VOLUME_SLICES):
        raise SettingsError(
            f"images_radiopedia.npy has {len(hu)} slices, not {sum(VOLUME_SLICES)}",
            "Download it again.",
        )
    body = hu[:, ::4, ::4] > -500
    changes = np.mean(body[1:] != body[:-1], axis=(1, 2))
    ends = np.cumsum(sorted(set(permutations(VOLUME_SLICES))), axis=1)
    return [0, *ends[changes[ends[:, :-1] - 1].sum(axis=1).argmax()].tolist()]


def _patients(root: Path) -> dict[int, str]:
    """Return the patient of each of the 100 slices, if MedSeg's list is under `root`."""
    if not (path := next(root.rglob(PATIENT_LIST), None)):
        return {}
    rows = csv.DictReader(path.read_text("utf-8-sig", errors="replace").splitlines())
    cells = ((row.get(SLICE_COLUMN) or "", row.get(CASE_COLUMN) or "") for row in rows)
    return {
        int(index): patient.strip()
        for index, patient in cells
        if index.strip().isdigit() and patient.strip()
    }
