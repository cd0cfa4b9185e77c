"""What a network's output channels mean, and how their logits become labels.

Each mask is decided on its own, so a further mask changes the lungs and the lesions only if its
channel says so. A pixel's label is a mixed-radix number with one digit for each group of
`channels_by_mask`, the first group lowest. A digit is the rank of the group's last positive
channel, or 0 if none is positive.
"""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel, NonNegativeInt

from pandfog.image.arrays import Bytes, Floats
from pandfog.image.segments import (
    CONSOLIDATION,
    GROUND_GLASS,
    LEFT_EFFUSION,
    LESIONS,
    RIGHT_EFFUSION,
    STANDARD_SEGMENTS,
    Segment,
)

MOST_LABELS = 128
"""A label's top bit is kept free for the side of its lung."""
SURE_LOGIT, NEIGHBOUR_WEIGHT = 6.0, 0.3


class Channel(BaseModel, frozen=True, extra="forbid"):
    """One logit for each pixel. Where several of one mask are positive, the last wins."""

    segment: str | None
    """The key of the segment that it marks. None marks lung that has no other segment."""
    left: str | None = None
    """The key of the segment that it marks instead, on the side of the left lung."""
    refines: NonNegativeInt | None = None
    """The index of an earlier channel. This one then counts only where that one is positive."""
    blended: bool = False
    """Whether its logits are blended with those of the neighbouring slices."""
    displaces: bool = False
    """Whether what it marks is neither lung nor lesion. It then counts only where it beats lung."""


STANDARD_CHANNELS = (
    Channel(segment=None),
    # A lesion counts even where the lung channel missed it, so that it never vanishes.
    Channel(segment=GROUND_GLASS.key, blended=True),
    Channel(segment=CONSOLIDATION.key, refines=1),
)
GUIDED_CHANNELS = (
    *STANDARD_CHANNELS,
    Channel(segment=RIGHT_EFFUSION.key, left=LEFT_EFFUSION.key, displaces=True),
)


def channels_by_mask(channels: Sequence[Channel], segments: Sequence[Segment]) -> list[list[int]]:
    """Group the channels' indices by mask. The first group is the lung channel and the lesions."""
    masks = {segment.key: segment.mask for segment in segments}
    groups: dict[str, list[int]] = {}
    for index, channel in enumerate(channels):
        groups.setdefault(masks[channel.segment] if channel.segment else LESIONS, []).append(index)
    return list(groups.values())


def decide(
    logits: Floats,
    channels: Sequence[Channel] = STANDARD_CHANNELS,
    segments: Sequence[Segment] = STANDARD_SEGMENTS,
) -> Bytes:
    """The label of each pixel of one slice, from logits with the channels first."""
    positive = logits > 0
    groups = channels_by_mask(channels, segments)
    for index, channel in enumerate(channels):
        if channel.refines is not None:
            positive[index] &= positive[channel.refines]
        if channel.displaces:
            positive[index] &= logits[index] > logits[0]
            positive[groups[0]] &= ~positive[index]
    labels = np.zeros(logits.shape[1:], np.uint8)
    for group in reversed(groups):
        digit = np.zeros_like(labels)
        for rank, index in enumerate(group, 1):
            np.maximum(digit, positive[index] * np.uint8(rank), out=digit)
        labels = labels * np.uint8(len(group) + 1) + digit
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
