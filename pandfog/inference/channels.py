"""What a network's output channels mean, and how their logits become labels."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, NonNegativeInt

from pandfog.image.arrays import Bytes, Floats
from pandfog.image.segments import CONSOLIDATION, GROUND_GLASS

CLEAR_LUNG = 1
"""The label of the first channel. Each channel's label is its index plus one."""
SURE_LOGIT, NEIGHBOUR_WEIGHT = 6.0, 0.3


class Channel(BaseModel, frozen=True, extra="forbid"):
    """One logit for each pixel. Where several are positive, the last channel wins."""

    segment: str | None
    """The key of the segment that it marks. None marks lung that has no other segment."""
    refines: NonNegativeInt | None = None
    """The index of an earlier channel. This one then counts only where that one is positive."""
    blended: bool = False
    """Whether its logits are blended with those of the neighbouring slices."""


STANDARD_CHANNELS = (
    Channel(segment=None),
    # A lesion counts even where the lung channel missed it, so that it never vanishes.
    Channel(segment=GROUND_GLASS.key, blended=True),
    Channel(segment=CONSOLIDATION.key, refines=1),
)


def decide(logits: Floats, channels: Sequence[Channel]) -> Bytes:
    """The label of each pixel of one slice, from logits with the channels first."""
    positive, labels = logits > 0, np.zeros(logits.shape[1:], np.uint8)
    for index, channel in enumerate(channels):
        if channel.refines is not None:
            positive[index] &= positive[channel.refines]
        np.maximum(labels, positive[index] * np.uint8(index + 1), out=labels)
    return labels


def blend_neighbours(logits: Sequence[Floats], channels: Sequence[Channel]) -> None:
    """Add a share of each slice's neighbours to its logits, in place.

    The logits are clipped first, so a slice on which the network is sure outweighs its neighbours.
    """
    for index, channel in enumerate(channels):
        if channel.blended:
            own = [plane[index].clip(-SURE_LOGIT, SURE_LOGIT) for plane in logits]
            below, above = [own[0], *own[:-1]], [*own[1:], own[-1]]
            for plane, lower, middle, upper in zip(logits, below, own, above, strict=True):
                plane[index] = middle + NEIGHBOUR_WEIGHT * (lower + upper)
