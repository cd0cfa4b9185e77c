"""COVID-19-CT-Seg (Ma Jun et al.), from Zenodo or Kaggle."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import nibabel as nib
import numpy as np

from pandfog.errors import SettingsError
from pandfog_model.data.datasets import case
from pandfog_model.data.manifest import UNKNOWN_KIND, LabelledScan

NAME = re.compile(r"(?:coronacases\D*|^case)(\d{3})$|radiopaedia.*?(\d+_\d{5}_\d)")
WINDOW_HU = (-1250, 250)
HEAD_FIRST = "7_85703_0"
KINDS = {0: 0, 1: UNKNOWN_KIND}


def cases(root: Path) -> Iterator[case.Case]:
    """Yield the collection's cases under `root`, or nothing if it has no lesion masks there."""
    found: dict[str, dict[str, Path]] = {}
    for path in case.niftis(root):
        if match := NAME.search(case.stem(path)):
            folders = "/".join(path.relative_to(root).parts[:-1]).lower()
            if "lung_and_infection" not in folders:
                role = (
                    "lesion"
                    if "infection_mask" in folders
                    else "lung"
                    if "lung_mask" in folders
                    else "image"
                )
                found.setdefault(match[1] or match[2], {})[role] = path
    for name, files in found.items() if any("lesion" in files for files in found.values()) else ():
        if absent := {"image", "lesion"} - set(files):
            raise SettingsError(
                f"COVID-19-CT-Seg's case {name} has no {min(absent)} file",
                "Unzip each download into a folder of its name.",
            )
        load = partial(case.with_masks, files["image"], files["lesion"], KINDS, files.get("lung"))
        if "_" in name:
            patient = case.radiopaedia_patient(
                nib.Nifti1Image.from_filename(files["image"]).shape[2]
            )
            yield case.Case(
                "radiopaedia", patient, f"radiopaedia-{name}", partial(_from_pictures, load, name)
            )
        else:
            yield case.Case("coronacases", name, f"coronacases-{name}", load)


def _from_pictures(load: partial[LabelledScan], name: str) -> LabelledScan:
    """Load a Radiopaedia volume, convert it to Hounsfield units and turn it upright.

    These volumes hold 0..255 of a window, and their front and back are the reverse of what their
    headers say.
    """
    scan = load()
    grey = np.stack([scan.volume.axial(z) for z in range(scan.volume.geometry.axial_shape[0])])
    turned = np.s_[:: -1 if name == HEAD_FIRST else 1, ::-1]
    hu = (
        np.rint(np.linspace(*WINDOW_HU, 256)).astype(np.int16)[grey]
        if grey.min() >= 0 and grey.max() < 256
        else grey
    )
    lesion, lung = (None if mask is None else mask[turned] for mask in (scan.lesion, scan.lung))
    return LabelledScan(case.radiopaedia_volume(hu[turned]), lesion, lung)
