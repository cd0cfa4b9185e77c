"""How far the figures move when one chest is made noisier, sharper, thicker or is reformatted.

The real DICOM scans must stay within 2 points. `--labelled` adds the labelled training volumes,
which cover the range of involvement behind `pandfog compare`'s smallest meaningful change.

    python benchmarks/robustness.py [--labelled]
"""

import sys

import numpy as np
from scipy import ndimage

import pandfog
from builders.scans import COVID_CHEST, SHARED_DATA, voxels_of
from pandfog.analysis.change import smallest_change_points

TARGET_POINTS = 2.0


def thicker(voxels, affine, axis, thickness_mm):
    """Average neighbouring planes along an axis, to about this thickness."""
    count = max(2, round(thickness_mm / np.linalg.norm(affine[:3, axis])))
    moved = np.moveaxis(voxels, axis, 0)
    merged = moved[: len(moved) // count * count].reshape(-1, count, *moved.shape[1:]).mean(axis=1)
    affine = affine.copy()
    affine[:3, 3] += affine[:3, axis] * (count - 1) / 2
    affine[:3, axis] *= count
    return np.moveaxis(merged, 0, axis), affine


def reformatted(voxels, affine, axis):
    """Reformat a volume as 3 mm coronal or sagittal planes, stored in that orientation."""
    voxels, affine = thicker(voxels, affine, axis, 3)
    order = [1 - axis, 2, axis]
    return voxels.transpose(order), affine[:, [*order, 3]]


def variants(voxels, affine):
    voxels = voxels.astype(np.float32)
    noise = np.random.default_rng(0).standard_normal(voxels.shape, dtype=np.float32)
    soft = ndimage.gaussian_filter(voxels, (*(0.8 / np.linalg.norm(affine[:3, :2], axis=0)), 0))
    return {
        "noise 25 HU": lambda: (voxels + 25 * noise, affine),
        "noise 60 HU": lambda: (voxels + 60 * noise, affine),
        "sharper": lambda: (voxels + 1.5 * (voxels - soft), affine),
        "softer": lambda: (soft, affine),
        "thicker": lambda: thicker(voxels, affine, 2, 5),
        "coronal": lambda: reformatted(voxels, affine, 1),
        "sagittal": lambda: reformatted(voxels, affine, 0),
    }


def involvement(voxels, affine):
    lungs = pandfog.segment(pandfog.Volume.from_array(voxels, affine)).report.lungs
    return np.array([lung.involved_percent for lung in (lungs.right, lungs.left, lungs.total)])


def shifts(path):
    """Return the involved percent of the right, left and both lungs, and each variant's shift."""
    scan = voxels_of(path)
    original = involvement(*scan)
    return original, {
        name: involvement(*make()) - original for name, make in variants(*scan).items()
    }


def main():
    paths = [COVID_CHEST]
    if "--labelled" in sys.argv:
        names = (
            "coronacases-002",
            "coronacases-003",
            "coronacases-005",
            "radiopaedia-3",
            "radiopaedia-9",
            "nsclc-001",
        )
        paths += [SHARED_DATA / "ct" / name.partition("-")[0] / f"{name}.nii.gz" for name in names]
    worst = {}
    for path in paths:
        original, moved = shifts(path)
        allowed = [smallest_change_points(percent) for percent in original]
        print(f"{path.name}: right, left, both {original}; compare ignores up to {allowed}")
        for name, shift in moved.items():
            print(f"  {name:12} {' '.join(f'{points:+6.2f}' for points in shift)}", flush=True)
        worst[path] = np.abs(list(moved.values())).max()
    print(f"covid-chest moves by at most {worst[COVID_CHEST]:.2f} points (target {TARGET_POINTS})")
    return bool(worst[COVID_CHEST] > TARGET_POINTS)


if __name__ == "__main__":
    sys.exit(main())
