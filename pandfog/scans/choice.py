"""Choosing the one stack of a study that is measured, and saying why."""

from collections.abc import Sequence
from hashlib import sha256

import numpy as np
from pydantic import BaseModel, Field

from pandfog.errors import NoSuchSeriesError, ScanTooLargeError, UnsuitableScanError
from pandfog.image.patient import count_patients
from pandfog.image.source import SHARP_KERNEL
from pandfog.scans.coverage import best_covering
from pandfog.scans.stacks import Stack, group_by

MAX_STACKS = 200
BEST_STEP_MM = (0.9, 3.1)
ASKED_FOR = "was asked for."
"""Ends the `choice` of a report whose series the user chose. Stored reports are matched by it."""


class SeriesOption(BaseModel, frozen=True):
    """One stack of a study. Its `first_image` is a UID, by which a result's stack is known."""

    name: str
    slices: int
    step_mm: float
    kernel: str
    is_axial: bool
    first_image: str = Field(exclude=True)


def choose(stacks: Sequence[Stack], series: str | None) -> tuple[Stack, str]:
    """Choose the stack that covers the most lung and, among equals, the best suited.

    Also returns the reason, which is empty where there was no choice.
    """
    named = _names(stacks)
    if series is not None:
        wanted = series.strip()
        stacks = [s for name, s in named.items() if wanted in (name, _number(s), *s.series_uids)]
        if not stacks:
            options = ", ".join(
                f"{name} ({len(stack.frames)} slices)" for name, stack in list(named.items())[:30]
            )
            raise NoSuchSeriesError(f"There is no CT series {wanted}", f"Pick one of {options}.")
    _require_one_study(stacks)
    if len(stacks) == 1:
        return stacks[0], "" if series is None else asked_for(series)
    longest = sorted(stacks, key=lambda stack: -len(stack.frames))[:MAX_STACKS]
    if len(longest[-1].frames) > 1 and len(stacks) > MAX_STACKS:
        raise ScanTooLargeError(
            f"The study has more than {MAX_STACKS} series", "Choose one series, or export fewer."
        )
    # Of stacks that tie, the first by name wins, so that a series which arrives later does not
    # displace its equal.
    covering = set(map(id, best_covering(longest)))
    equals = [stack for stack in named.values() if id(stack) in covering]
    best, *rivals = sorted(equals, key=lambda stack: list(_merits(stack).values()), reverse=True)
    reason = "covers the most lung"
    if rivals:
        ours, theirs = _merits(best), _merits(rivals[0])
        reason += ", and " + next(
            (merit for merit in ours if ours[merit] != theirs[merit]), "is as well suited as any"
        )
    name = next(name for name, stack in named.items() if stack is best)
    among = [name for name, stack in named.items() if any(stack is s for s in stacks)]
    explanation = f"Of series {', '.join(among[:12])}, series {name} {reason}."
    return best, explanation if series is None else asked_for(series)


def describe(stacks: Sequence[Stack]) -> list[SeriesOption]:
    """List the stacks of a study under the names by which one can be asked for."""
    return [
        SeriesOption(
            name=name,
            slices=len(stack.frames),
            step_mm=round(stack.usual_step_mm, 2),
            kernel=stack.frames[0].kind[1],
            is_axial=bool(_merits(stack)["is axial"]),
            first_image=stack.frames[0].instance.sop_instance_uid,
        )
        for name, stack in _names(stacks).items()
    ]


def asked_for(series: str) -> str:
    """Say which series the user asked for. A UID is hashed, since it could identify a patient."""
    shown = (
        series.strip()
        if len(series) < 12
        else f"with the hash {sha256(series.encode()).hexdigest()[:8]}"
    )
    return f"Series {shown} {ASKED_FOR}"


def _number(stack: Stack) -> str:
    return stack.frames[0].instance.series_number or "0"


def _names(stacks: Sequence[Stack]) -> dict[str, Stack]:
    """Name each stack by its series' number, with /1, /2 and so on where several share it.

    Overlapping acquisitions that were joined are named like 2/joined.
    """
    in_order = sorted(
        stacks,
        key=lambda s: (
            _number(s).zfill(12),
            s.acquisitions,
            s.frames[0].instance.series_uid,
            s.frames[0].order,
        ),
    )
    by_number = group_by(in_order, lambda s: _number(s) + ("/joined" if s.acquisitions > 1 else ""))
    return {
        f"{number}/{index}" if len(group) > 1 else number: stack
        for number, group in by_number.items()
        for index, stack in enumerate(group, 1)
    }


def _require_one_study(stacks: Sequence[Stack]) -> None:
    """Refuse stacks that come from more than one patient or study."""
    instances = [stack.frames[0].instance for stack in stacks]
    patients = count_patients(instance.patient for instance in instances)
    if patients > 1:
        raise UnsuitableScanError(
            f"The export holds scans of {patients} patients",
            "Give each study as its own scan, as in FOLDER/*.",
        )
    studies = len({instance.study_uid for instance in instances})
    if studies > 1:
        raise UnsuitableScanError(
            f"The export holds {studies} studies",
            "Give each study as its own scan, or choose one series by its UID.",
        )


def _merits(stack: Stack) -> dict[str, float]:
    """Score a stack on each criterion, the most important first. Higher is better."""
    frame, (low, high) = stack.frames[0], BEST_STEP_MM
    image_type, kernel = frame.kind
    step_mm = max(stack.usual_step_mm, frame.thickness_mm or 0, 0.01)
    return {
        "has no missing slices": len(stack.frames) < 2
        or stack.steps_mm.max() < 1.5 * stack.usual_step_mm,
        "is one acquisition": stack.acquisitions == 1,
        "is axial": abs(np.cross(frame.orientation[:3], frame.orientation[3:])[2]) > 0.8,
        "has slices nearest to 1 to 3 mm": -round(max(low / step_mm, step_mm / high, 1), 1),
        "is an original": image_type.startswith("ORIGINAL"),
        "has the softer kernel": not SHARP_KERNEL.search(kernel),
        "has the most slices": len(stack.frames),
    }
