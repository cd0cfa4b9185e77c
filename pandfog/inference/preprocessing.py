"""From Hounsfield units to a network's input, in the same way for training and for serving."""

import numpy as np
from pydantic import BaseModel, Field

from pandfog.image.arrays import Bytes, Floats, Hounsfield


class Preprocessing(BaseModel, frozen=True, extra="forbid"):
    """The settings that a network was trained with. They travel in its bundle."""

    pixel_mm: float = Field(gt=0)
    window_hu: tuple[int, int]
    context_mm: float = Field(ge=0)
    """The network also sees the slices about this far above and below."""
    side_multiple: int = Field(gt=0)
    """The network's coarsest stride."""

    side: int | None = Field(None, gt=0)
    """If given, every whole slice is resized to a square of this many pixels, as the papers do."""

    def to_grey(self, hu: Hounsfield) -> Bytes:
        """Map the window of Hounsfield units onto grey values from 0 to 255."""
        low, high = self.window_hu
        grey = np.clip(hu, low, high).astype(np.float32)
        grey -= low
        grey *= 255 / (high - low)
        grey += 0.5
        return grey.astype(np.uint8)


def network_input(slices: Bytes, index: int, context: int) -> Floats:
    """Stack the slice below, the slice itself and the one above, as channels first in 0..1.

    `slices` starts `context` slices before the one with index 0.
    """
    return np.multiply(
        slices[[index, index + context, index + 2 * context]], 1 / 255, dtype=np.float32
    )
