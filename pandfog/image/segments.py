"""The table of segments: what each value of each mask means, and how it is shown and coded.

Measurements, files, pictures and the viewer all read this table. A bundle may bring a
longer one.
"""

from collections.abc import Iterable
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, Field

LUNGS, LESIONS = "lungs", "lesions"
"""The two masks that every result has. Each mask is saved as `NAME.nii.gz`."""
EFFUSION, LOBES = "effusion", "lobes"
PRIVATE_SCHEME = "99PANDFOG"

Key = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,31}$")]
Words = Annotated[str, Field(pattern=r"^[^\\\x00-\x1f]{1,56}$")]
Byte = Annotated[int, Field(ge=0, le=255)]
Origin = Literal["model", "given", "edited"]
"""Where a mask came from: a network, the user's own file, or a correction of either."""


class Code(NamedTuple):
    """A DICOM coded concept."""

    value: Words
    scheme: Annotated[str, Field(pattern=r"^[\w-]{1,16}$")]
    meaning: Words


ORGAN = Code("91772007", "SCT", "Organ")
ABNORMALITY = Code("49755003", "SCT", "Morphologically Abnormal Structure")


class Segment(BaseModel, frozen=True, extra="forbid"):
    """One structure that is outlined and measured."""

    key: Key
    """The name of its figures in `report.json`."""
    name: Words
    mask: Key
    value: int = Field(ge=1, le=255)
    """Its value in that mask."""
    colour: tuple[Byte, Byte, Byte]
    category: Code = ABNORMALITY
    type: Code
    parent: Literal["lungs"] | None = None
    """The mask that it lies in. A segment in the lungs is measured for each lung."""
    volume_code: str | None = Field(default=None, pattern=r"^[\w-]{1,16}$")
    """Our private code for its volume in a lung. By default, its key."""


# The colours follow Okabe and Ito's, which colour-blind readers can tell apart.
RIGHT_LUNG = Segment(
    key="right_lung",
    name="Right lung",
    mask=LUNGS,
    value=1,
    colour=(86, 180, 233),
    category=ORGAN,
    type=Code("3341006", "SCT", "Right lung"),
)
LEFT_LUNG = Segment(
    key="left_lung",
    name="Left lung",
    mask=LUNGS,
    value=2,
    colour=(0, 178, 130),
    category=ORGAN,
    type=Code("44029006", "SCT", "Left lung"),
)
GROUND_GLASS = Segment(
    key="ground_glass",
    name="Ground glass",
    mask=LESIONS,
    value=1,
    colour=(240, 228, 66),
    type=Code("RID28531", "RADLEX", "Ground-glass opacity"),
    parent="lungs",
    volume_code="GG-VOLUME",
)
CONSOLIDATION = Segment(
    key="consolidation",
    name="Consolidation",
    mask=LESIONS,
    value=2,
    colour=(235, 94, 20),
    type=Code("RID43255", "RADLEX", "Consolidation"),
    parent="lungs",
    volume_code="CONS-VOLUME",
)
CONSOLIDATION_HU = -350
"""A lesion of unknown kind is taken for consolidation where it is denser than this.

Of all thresholds, it agrees best with the kinds that MedSeg's radiologist drew.
"""
SIDES, LESION_KINDS = (RIGHT_LUNG, LEFT_LUNG), (GROUND_GLASS, CONSOLIDATION)
STANDARD_SEGMENTS = (*SIDES, *LESION_KINDS)
PLEURAL_EFFUSION = Code("60046008", "SCT", "Pleural effusion")
RIGHT_EFFUSION = Segment(
    key="right_effusion",
    name="Right effusion",
    mask=EFFUSION,
    value=1,
    colour=(204, 121, 167),
    type=PLEURAL_EFFUSION,
)
LEFT_EFFUSION = Segment(
    key="left_effusion",
    name="Left effusion",
    mask=EFFUSION,
    value=2,
    colour=(150, 130, 255),
    type=PLEURAL_EFFUSION,
)
EFFUSIONS = (RIGHT_EFFUSION, LEFT_EFFUSION)


def mask_names(segments: Iterable[Segment]) -> list[str]:
    """Each mask of these segments once, in the table's order."""
    return list(dict.fromkeys(segment.mask for segment in segments))


def _checked(segments: tuple[Segment, ...]) -> tuple[Segment, ...]:
    """Refuse a table that lacks the standard segments, repeats one, or misplaces a new one."""
    if segments[: len(STANDARD_SEGMENTS)] != STANDARD_SEGMENTS:
        raise ValueError("the table must begin with the two lungs, ground glass and consolidation")
    keys = {segment.key for segment in segments} - {"volume", EFFUSION}  # a lung's own figures
    if not len(keys) == len({(s.mask, s.value) for s in segments}) == len(segments):
        raise ValueError("each segment needs its own key, and its own value in its mask")
    for segment in segments[len(SIDES) :]:
        if segment.mask == LUNGS or (segment.mask == LESIONS and not segment.parent):
            raise ValueError(f"{segment.key} can't be a third lung, nor a lesion outside the lungs")
    if LOBES in mask_names(segments):
        raise ValueError(f"every result has the mask {LOBES} already, so give yours another name")
    if tuple(s for s in segments if s.mask == EFFUSION) not in ((), EFFUSIONS):
        raise ValueError("the effusion mask holds the right and the left effusion, and no other")
    return segments


SegmentTable = Annotated[tuple[Segment, ...], AfterValidator(_checked)]
