"""A synthetic chest for demonstrations, known answers and tests. It holds no patient's data."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pandfog.image.arrays import Floats, Hounsfield

FIELD_MM = 360.0
LENGTH_MM = 300.0


def chest_phantom(
    seed: int = 0, *, slices: int = 96, side: int = 288
) -> tuple[Hounsfield, NDArray[np.float64]]:
    """Return voxels in HU, indexed as in nibabel, and their affine.

    The right lung is the larger and has the most opacity.
    """
    rng = np.random.default_rng(seed)
    pixel_mm, step_mm = FIELD_MM / side, LENGTH_MM / slices
    line = (np.arange(side, dtype=np.float32) - (side - 1) / 2) * pixel_mm
    x, y = line[None, :], line[:, None]  # towards the patient's left and back
    # Centre, radius and density of each opacity: two on the right, a small one on the left.
    opacities = [
        (rng.normal((-95, 40, -10), 6), rng.uniform(28, 48), 0.45),
        (rng.normal((-60, 65, -50), 5), rng.uniform(16, 26), 0.97),
        (rng.normal((95, 45, 10), 5), rng.uniform(14, 20), 0.45),
    ]

    def ellipse(cx: float, cy: float, rx: float, ry: float) -> Floats:
        """1 inside and 0 outside, over an edge about 2 mm wide."""
        radius = np.hypot((x - cx) / max(rx, 1e-3), (y - cy) / max(ry, 1e-3))
        return np.clip((1 - radius) * min(rx, ry) / 2 + min(rx, ry, 0.5), 0, 1, dtype=np.float32)

    def texture(cells: int) -> Floats:
        coarse = Image.fromarray(rng.standard_normal((cells, cells), dtype=np.float32))
        return np.asarray(coarse.resize((side, side), Image.Resampling.BICUBIC))

    def swell(z: float, centre: float, reach: float) -> float:
        """The relative width at height `z` of an ellipsoid with this centre and half-height."""
        return float(np.sqrt(max(0, 1 - ((z - centre) / reach) ** 2)))

    wall = (
        -1000
        + 900 * ellipse(0, 0, 165, 122)
        + 145 * ellipse(0, 0, 153, 110)
        + 450 * ellipse(0, 68, 18, 17)
    )
    for angle in np.linspace(0, 2 * np.pi, 14, endpoint=False):
        wall += 500 * ellipse(141 * np.sin(angle), -100 * np.cos(angle), 7, 6)
    wall[(abs(y - 135) < 1.5) & (abs(x) < 160)] = 200  # the table
    cage = ellipse(0, 0, 134, 94) * (1 - ellipse(0, 66, 26, 34))
    voxels = np.empty((slices, side, side), np.int16)
    for index in range(slices):
        z = (index + 0.5) * step_mm - LENGTH_MM / 2
        width, dome, heart = swell(z, -50, 180), swell(z, -150, 75), swell(z, -35, 70)
        right, left = (ellipse(s * (50 + 24 * width), 8, 62 * width, 96 * width) for s in (-1, 1))
        outside_heart = 1 - ellipse(18, -32, 60 * heart, 52 * heart)
        outside_dome = 1 - ellipse(0, -15, 190 * dome, 140 * dome)
        lung = np.maximum(right, left) * cage * (outside_heart * outside_dome)
        density = 0.14 + 0.015 * texture(60) + np.clip(texture(110) - 1.7, 0, 0.7)  # with vessels
        for (cx, cy, cz), radius, share in opacities:
            if reach := radius * swell(z, cz, radius):
                density += (
                    ellipse(cx, cy, reach, reach)
                    * (1 - density)
                    * np.minimum(share + 0.06 * texture(50), 1)
                )
        plane = wall + lung * (1040 * density - 1000 - wall)
        if z > 40:
            plane += ellipse(0, 5, 9, 9) * (-1000 - plane)  # the trachea
        voxels[index] = plane + 12 * rng.standard_normal((side, side), dtype=np.float32)
    affine = np.diag([-pixel_mm, -pixel_mm, step_mm, 1])
    affine[:3, 3] = -line[0], -line[0], (step_mm - LENGTH_MM) / 2
    return np.maximum(voxels, -1024).T, affine
