"""Fixtures for tests that train."""

import numpy as np
import pytest
from PIL import Image

from builders.scans import write_nifti
from pandfog.phantom import chest_phantom
from pandfog.xray.classifier import CLASSES
from pandfog_model.recipe import Recipe, load_recipe

XRAY_CHANGES = (
    "network.side=16",
    "training.steps=60",
    "training.batch=8",
    "training.optimizer=adam",
    "training.weight_decay=0",
    "training.learning_rate=5e-4",
)
HEADER = "site,patient,split,image,lesion,lung"
ROWS = (
    "north,p0,train,0.nii,0-lesion.nii,0-lung.nii",
    "south/é,p1,train,1.nii,1-lesion.nii,",
    "north,p2,test,2.nii,2-lesion.nii,2-lung.nii",
)


@pytest.fixture(scope="session")
def manifest(tmp_path_factory):
    """Three phantoms, labelled by their densities."""
    folder = tmp_path_factory.mktemp("labelled")
    for seed in range(3):
        voxels, affine = chest_phantom(seed, slices=20, side=128)
        x, y = np.ogrid[-180:180:128j, -180:180:128j]
        lung = (np.hypot(x / 134, y / 94) < 1)[..., None] & (voxels < -300)
        write_nifti(folder / f"{seed}.nii", voxels, affine, descrip="Miller")
        write_nifti(folder / f"{seed}-lung.nii", lung.astype("u1"), affine)
        write_nifti(folder / f"{seed}-lesion.nii", (lung & (voxels > -600)).astype("u1"), affine)
    (folder / "manifest.csv").write_text("\n".join([HEADER, *ROWS]), encoding="utf-8")
    return folder / "manifest.csv"


@pytest.fixture(scope="session")
def recipe():
    """`compact`, shrunk."""
    values = load_recipe("compact").model_dump()
    values["preprocessing"] |= {"pixel_mm": 4.0, "context_mm": 15.0, "side_multiple": 4}
    values["network"]["widths"] = (8, 8)
    values["training"] |= {
        "steps": 120,
        "batch": 4,
        "crop": 48,
        "learning_rate": 0.02,
        "site_share": (0.4, 0),
    }
    return Recipe(**values)


@pytest.fixture(scope="session")
def xray_manifest(tmp_path_factory):
    """Ninety noisy pictures whose class is the direction of their stripes, or having none."""
    folder, rng = tmp_path_factory.mktemp("radiographs"), np.random.default_rng(0)
    stripes = np.indices((32, 32)) // 4 % 2
    lines = ["image,label,source,patient,split"]
    for index in range(90):
        pattern = (0 * stripes[0], *stripes)[index % 3]
        Image.fromarray((rng.integers(60, size=(32, 32)) + 150 * pattern).astype("u1")).save(
            folder / f"{index}.png"
        )
        source = "cohen" if index % 3 == 2 else "nih"
        split = "train" if index < 75 else "test"
        lines.append(f"{index}.png,{CLASSES[index % 3]},{source},Miller-{index},{split}")
    (folder / "manifest.csv").write_text("\n".join(lines))
    return folder / "manifest.csv"


@pytest.fixture(scope="session")
def xray_recipe():
    return load_recipe("squeezenet", XRAY_CHANGES)
