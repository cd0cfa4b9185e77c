"""Whether the anatomy bears out what a scan's header says of its sides, direction and scale."""

from dataclasses import dataclass
from math import sqrt

from pandfog.analysis.measurements import LungFigures, Lungs, MeasuredSegment
from pandfog.image.segments import EFFUSION, LUNGS
from pandfog.image.volume import Volume
from pandfog.inference.anatomy import Pose

ADULT_YEARS = 18
LIKELY = 0.8
"""The anatomy contradicts the header where the network gives that at least this probability."""
ENOUGH_IN_VIEW = 0.5
"""With less of the lungs in view, the network's votes are too unsure to overrule a header."""
USUAL_MM = 213
"""A usual adult's lungs are this long. So is the geometric mean of their width and depth."""
ADULT_WIDTHS, ADULT_LENGTHS = (0.72, 1.33), (0.5, 1.5)
LOOKS_SMALL, LOOKS_LARGE = 0.88, 1.12
"""Lungs of an odd size contradict the header only if the rest of the anatomy looks odd too."""
CONVERT = "Convert the DICOM series again, or give the series itself."


@dataclass(frozen=True)
class HeaderCheck:
    """The outcome of checking a header.

    Attributes:
        reason: how the anatomy contradicts it, or None if it does not.
        only_sides: whether the figures of both lungs together still hold.
    """

    reason: str | None = None
    only_sides: bool = False

    def censored(
        self, lungs: Lungs, segments: list[MeasuredSegment]
    ) -> tuple[Lungs, list[MeasuredSegment]]:
        """Return the figures with None for each that rests on a contradicted header."""
        if not self.reason:
            return lungs, segments
        nothing = LungFigures.model_validate(dict.fromkeys(lungs.total.model_dump()))
        total = lungs.total if self.only_sides else nothing
        kept = [
            segment
            if self.only_sides and segment.mask not in (LUNGS, EFFUSION)
            else segment.model_copy(update={"volume_ml": None})
            for segment in segments
        ]
        return Lungs(right=nothing, left=nothing, total=total), kept


def check_header(pose: Pose | None, volume: Volume) -> HeaderCheck:
    """Compare a scan's header with how its chest lies. A short scan has no `pose`."""
    if volume.geometry.is_identity:
        return HeaderCheck(
            "The scan's affine is the identity, which programs write when they have lost its "
            f"spacing and orientation. So its sides and volumes are unknown. {CONVERT}"
        )
    if not pose:
        return HeaderCheck()
    if pose.axes_swapped > LIKELY and pose.in_view >= ENOUGH_IN_VIEW / 2:
        return HeaderCheck(f"The anatomy shows that the header mixes up the scan's axes. {CONVERT}")
    if pose.in_view < ENOUGH_IN_VIEW:
        return HeaderCheck()
    is_child = (age := volume.source.age_years) is not None and age < ADULT_YEARS
    length_mm, depth_mm, width_mm = pose.extent_mm
    sizes = {
        "wide": (sqrt(depth_mm * width_mm) / USUAL_MM, pose.width, ADULT_WIDTHS),
        "long": (length_mm / pose.in_view / USUAL_MM, pose.length, ADULT_LENGTHS),
    }
    odd = [
        f"{size:.1f} times as {word}"
        for word, (size, look, (least, most)) in sizes.items()
        if (size < least and look < LOOKS_SMALL) or (size > most and look > LOOKS_LARGE)
    ]
    if odd and not is_child:
        return HeaderCheck(
            f"By the header's spacing the chest is {' and '.join(odd)} as an adult's, which is "
            f"implausible. If the patient is an adult, the spacing is wrong. {CONVERT}"
        )
    flips = {
        "head and feet": pose.upside_down,
        "front and back": pose.back_to_front,
        "right and left": pose.mirrored,
    }
    if swapped := [pair for pair, probability in flips.items() if probability > LIKELY]:
        unless = ", unless the patient has situs inversus" * (swapped == ["right and left"])
        return HeaderCheck(
            f"The anatomy shows that the header swaps {', and '.join(swapped)}{unless}. So the "
            f"sides are unknown, and the masks may have them wrong. {CONVERT}",
            only_sides=True,
        )
    return HeaderCheck()
