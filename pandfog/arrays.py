"""Names for the kinds of array."""

import numpy as np
from numpy.typing import NDArray

Hounsfield = NDArray[np.int16]
Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]
