"""The channels of the networks that are trained here."""

from enum import IntEnum


class Output(IntEnum):
    """Each is a logit, in the order of `pandfog.inference.channels.GUIDED_CHANNELS`."""

    LUNG = 0
    LESION = 1
    CONSOLIDATION = 2
    """Rather than ground glass, given a lesion."""
    EFFUSION = 3
