"""A picture of where a model's lesions and the labelled ones disagree."""

import numpy as np
from PIL import Image

from pandfog.image.arrays import Mask
from pandfog.image.volume import Volume
from pandfog.results.pictures import paint

WIDTH = 440
WINDOW_HU = (-1024, 200)
COLOURS = {"Found": (0, 178, 130), "Missed": (235, 94, 20), "False alarm": (86, 180, 233)}


def worst_slice(volume: Volume, found: Mask, labelled: Mask) -> Image.Image:
    """Draw the slice with the most wrong voxels twice: plain, and with its errors coloured."""
    z = int(np.argmax([np.count_nonzero(a != b) for a, b in zip(found, labelled, strict=True)]))
    _, rows, columns = found.shape
    _, row_mm, column_mm = volume.geometry.axial_spacing_mm
    size = WIDTH, int(np.clip(WIDTH * rows * row_mm / (columns * column_mm), 1, 2 * WIDTH))
    grey = np.interp(volume.axial(z), WINDOW_HU, (0, 255)).astype(np.uint8)
    plain = np.array(Image.fromarray(grey).resize(size, Image.Resampling.BICUBIC).convert("RGB"))
    marked = plain.copy()
    regions = found[z] & labelled[z], labelled[z] & ~found[z], found[z] & ~labelled[z]
    for region, colour in zip(regions, COLOURS.values(), strict=True):
        paint(marked, np.asarray(Image.fromarray(region).resize(size)), colour, 0.3)
    return Image.fromarray(np.hstack([plain, marked]))
