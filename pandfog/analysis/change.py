"""Whether a lung's involvement has changed between two scans by more than noise."""

from math import sqrt
from typing import Literal

from pydantic import BaseModel

from pandfog.analysis.measurements import LobeFigures, LungFigures

FLOOR_POINTS, POINTS_PER_ROOT_PERCENT = 0.5, 0.6
"""The upper bound of the variation that `benchmarks/robustness.py` measures."""


def smallest_change_points(involved_percent: float) -> float:
    """The change, in percentage points, that noise, kernel and slice thickness alone can cause.

    It grows with the involvement, because a larger opacity has a longer outline.
    """
    return round(FLOOR_POINTS + POINTS_PER_ROOT_PERCENT * sqrt(involved_percent), 1)


class Change(BaseModel, frozen=True):
    """One lung's figures in two scans, and what their difference means."""

    earlier: LungFigures
    later: LungFigures
    change_points: float | None
    smallest_change_points: float | None
    verdict: Literal["more opacity", "less opacity", "too small to mean anything", "not comparable"]


class LobeChange(BaseModel, frozen=True):
    """One lobe's figures in two scans. It gets no verdict, because its borders move too."""

    earlier: LobeFigures
    later: LobeFigures
    change_points: float | None


def change_points(earlier: LungFigures, later: LungFigures) -> float | None:
    """The later involved percentage less the earlier one, if there are both."""
    before, after = earlier.involved_percent, later.involved_percent
    return None if before is None or after is None else round(after - before, 2)


def judge_change(earlier: LungFigures, later: LungFigures, whole: bool) -> Change:
    """Compare one lung in two scans. There is a verdict only if both show `whole` lungs."""
    if (change := change_points(earlier, later)) is None:
        return Change(
            earlier=earlier,
            later=later,
            change_points=None,
            smallest_change_points=None,
            verdict="not comparable",
        )
    smallest = smallest_change_points(max(lung.involved_percent or 0 for lung in (earlier, later)))
    direction = "more opacity" if change > 0 else "less opacity"
    verdict = direction if abs(change) > smallest else "too small to mean anything"
    return Change(
        earlier=earlier,
        later=later,
        change_points=change,
        smallest_change_points=smallest,
        verdict=verdict if whole else "not comparable",
    )
