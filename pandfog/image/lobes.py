"""The five lobes: their values in the lobe mask, their names and their codes.

They are not in the table of segments, because they divide the lungs and mark nothing further.
"""

from typing import NamedTuple

from pandfog.image.segments import LEFT_LUNG, RIGHT_LUNG, Code, Segment


class Lobe(NamedTuple):
    """One lobe. Its `key` names its figures in `report.json`."""

    key: str
    value: int
    lung: Segment
    code: Code

    @property
    def name(self) -> str:
        return self.key.replace("_", " ").capitalize()


FIVE_LOBES = RIGHT_UPPER, RIGHT_MIDDLE, RIGHT_LOWER, LEFT_UPPER, LEFT_LOWER = (
    Lobe("right_upper", 1, RIGHT_LUNG, Code("42400003", "SCT", "Upper lobe of right lung")),
    Lobe("right_middle", 2, RIGHT_LUNG, Code("72481006", "SCT", "Middle lobe of right lung")),
    Lobe("right_lower", 3, RIGHT_LUNG, Code("266005", "SCT", "Lower lobe of right lung")),
    Lobe("left_upper", 4, LEFT_LUNG, Code("44714003", "SCT", "Upper lobe of left lung")),
    Lobe("left_lower", 5, LEFT_LUNG, Code("41224006", "SCT", "Lower lobe of left lung")),
)
LUNG_OF_LOBE = (0, *(lobe.lung.value for lobe in FIVE_LOBES))
"""A table from the values of the lobe mask to those of the lung mask."""
