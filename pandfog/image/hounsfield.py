"""Whether values are Hounsfield units, judged by the pixels: tags and storage types can mislead."""

from collections.abc import Sequence

import numpy as np

from pandfog.errors import UnsuitableScanError
from pandfog.image.arrays import Hounsfield

FIX = "Export the original CT images, with their rescale slope and intercept and no window applied."


def require_hounsfield(sample: Sequence[Hounsfield]) -> None:
    """Refuse a scan whose sampled slices are not in Hounsfield units.

    Any CT of a body holds air or lung, far below zero, and soft tissue, near zero.
    """
    values = np.concatenate([plane[::2, ::2].ravel() for plane in sample])
    low, high = int(values.min()), int(values.max())
    solid = values[values > -400]
    if high < -500 and low < high:
        raise UnsuitableScanError(
            "The scan shows only air, so it does not look like a chest CT", "Send the chest series."
        )
    if low == high:
        problem = f"every pixel is {low}"
    elif low >= 0 and high <= 255:
        problem = f"its values run from {low} to {high}, like a windowed 8-bit or normalised copy"
    elif low > -700:
        problem = f"its lowest value is {low}, where air is -1000"
    elif np.mean(abs(values) < 200) < 0.005:
        problem = "it has no soft tissue near 0"
    elif np.mean(solid > 700) > 0.3:
        problem = "its soft tissue lies far above 0, as when air is stored as 0"
    elif np.mean((values > -980) & (values < -300)) < 0.001:
        problem = "it has nothing between air and tissue, like a mask or a map of something else"
    else:
        return
    raise UnsuitableScanError(f"The scan is not in Hounsfield units: {problem}", FIX)
