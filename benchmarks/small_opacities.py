"""Check that 6 mm opacities are found in thin slices, with and without slice subsampling.

Balls are painted into clear lung of the thin chest, at random heights between its slices.

    python benchmarks/small_opacities.py [MODEL]
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy import ndimage

import pandfog
from builders.scans import EVALUATION_MODEL, thin_chest, voxels_of

DIAMETER_MM, APART_MM, BALLS, DENSITIES_HU = 6, 25, 40, (-550, -400, -200, 0)


def clear_places(result, count):
    """Return random voxel positions that each have 8 mm of clear lung around them."""
    spacing_mm = np.linalg.norm(result.affine[:3, :3], axis=0)
    rng, places = np.random.default_rng(0), []
    clear = ((result.lungs > 0) & (result.lesions == 0)).view("u1")
    deep = np.argwhere(
        ndimage.minimum_filter(clear, np.rint(16 / spacing_mm).astype(int), mode="constant")
    )
    for place in rng.choice(deep, 50 * count) + rng.uniform(-0.5, 0.5, (50 * count, 3)):
        if all(np.linalg.norm((place - other) * spacing_mm) > APART_MM for other in places):
            places.append(place)
    return places[:count]


def found(voxels, affine, places, hu, **options):
    """Paint a ball at each place, and return whether the model marks each one."""
    spacing_mm, painted, balls = np.linalg.norm(affine[:3, :3], axis=0), voxels.copy(), []
    for place in places:
        near = np.indices((21, 21, 21)).reshape(3, -1).T + np.rint(place).astype(int) - 10
        distances_mm = np.linalg.norm((near - place) * spacing_mm, axis=1)
        ball = tuple(near[distances_mm <= DIAMETER_MM / 2].T)
        balls.append(ball)
        painted[ball] = np.maximum(
            painted[ball], hu + np.random.default_rng(0).normal(0, 30, len(ball[0]))
        )
    lesions = pandfog.segment(pandfog.Volume.from_array(painted, affine), **options).lesions
    return np.array([lesions[ball].any() for ball in balls])


def main():
    model, missed = sys.argv[1] if sys.argv[1:] else EVALUATION_MODEL, 0
    with TemporaryDirectory() as name:
        voxels, affine = voxels_of(thin_chest(Path(name)))
    places = clear_places(
        pandfog.segment(pandfog.Volume.from_array(voxels, affine), model=model), BALLS
    )
    for hu in DENSITIES_HU:
        fast, full = (
            found(voxels, affine, places, hu, model=model, every_slice=every)
            for every in (False, True)
        )
        print(
            f"{hu:5} HU: of {len(places)}, subsampling finds {fast.sum()}, "
            f"and every slice {full.sum()}",
            flush=True,
        )
        missed += np.count_nonzero(~fast)
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
