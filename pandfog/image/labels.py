"""The numbers in masks, and what they mean."""

from enum import IntEnum


class Output(IntEnum):
    """The network's channels: each is a logit."""

    LUNG = 0
    LESION = 1
    CONSOLIDATION = 2
    """Rather than ground glass, given a lesion."""


class Tissue(IntEnum):
    """What a slab's labels say of a pixel."""

    OUTSIDE = 0
    CLEAR = 1
    GROUND_GLASS = 2
    CONSOLIDATION = 3


class Side(IntEnum):
    """The values of `lungs.nii.gz`."""

    RIGHT = 1
    LEFT = 2


class Lesion(IntEnum):
    """The values of `lesions.nii.gz`."""

    GROUND_GLASS = 1
    CONSOLIDATION = 2


LEFT_BIT = 4
"""A cleaned label is a `Tissue`, plus this in the left lung."""
CLEANED_LABELS = 8

SIDE_OF = (0, *[Side.RIGHT] * 3, 0, *[Side.LEFT] * 3)
LESION_OF = (0, 0, Lesion.GROUND_GLASS, Lesion.CONSOLIDATION) * 2
"""Each mask's value, by cleaned label."""
