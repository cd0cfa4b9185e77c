"""The edits that a reader can make. A point is a slice, a row and a column of the axial view."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from pandfog.image.segments import Key

CLEAR, NOTHING = "clear", "nothing"
Coordinate = Annotated[float, Field(ge=-1e5, le=1e5)]
Point = tuple[Coordinate, Coordinate, Coordinate]
"""A whole number is the middle of a voxel."""


class _Edit(BaseModel, frozen=True, extra="forbid"):
    to: Key
    """What the voxels become: a segment's or a lobe's key, `clear` lung, or `nothing`."""


class Region(_Edit, frozen=True):
    """Relabels all of the lesion, or else of the other segment or the lobe, that is at a point."""

    tool: Literal["region"] = "region"
    at: Point


class Stroke(_Edit, frozen=True):
    """Relabels what a ball touches on its way along a path."""

    tool: Literal["brush"] = "brush"
    path: tuple[Point, ...] = Field(min_length=1, max_length=500)
    radius_mm: float = Field(ge=0, le=50)
    hu: tuple[int, int] | None = None
    """If given, only voxels in this range change. Both ends count."""
    within_lungs: bool = False
    """Whether only voxels that are lung already change. For a lobe, that is its own lung."""

    @model_validator(mode="after")
    def _has_a_range(self) -> Self:
        if self.hu and self.hu[0] > self.hu[1]:
            raise ValueError("the lowest HU is above the highest")
        return self


Edit = Annotated[Region | Stroke, Field(discriminator="tool")]
