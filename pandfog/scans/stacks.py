"""Sorting frames into stacks: parallel slices of one reconstruction, in order of position."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, compress

import numpy as np
from numpy.typing import NDArray

from pandfog.errors import DamagedScanError, ScanError, UnsuitableScanError
from pandfog.image.patient import count_patients
from pandfog.image.volume import LPS_TO_RAS, Geometry
from pandfog.scans.headers import Frame
from pandfog.scans.pixels import DicomPlanes

SAME_PLACE_MM = 0.02
HOLE_MM = 10.0
UNEVEN_SHARE = 0.1
OFF_LINE_MM = 3.0
SEAM_STEPS = (0.4, 1.4)
"""Where two acquisitions are joined, the step between them is this many usual steps."""


@dataclass(frozen=True)
class Stack:
    """Parallel frames that form one volume, in order of position."""

    frames: Sequence[Frame]
    duplicates: int = 0
    acquisitions: int = 1
    """How many overlapping acquisitions it was joined from."""
    has_repeats: bool = False
    """Whether other images lie at some of its positions, and only their order told them apart."""

    @cached_property
    def series_uids(self) -> set[str]:
        """The stack's series UIDs. There are several only where each file was given its own."""
        return {frame.instance.series_uid for frame in self.frames}

    @cached_property
    def planes(self) -> DicomPlanes:
        return DicomPlanes(self.frames)

    @cached_property
    def steps_mm(self) -> NDArray[np.float64]:
        return np.diff(_heights(self.frames))

    @cached_property
    def usual_step_mm(self) -> float:
        """The lower median of the steps, so that of two steps a hole is never the usual one."""
        if len(self.frames) == 1:
            return self.frames[0].thickness_mm or 0.0
        return float(np.quantile(self.steps_mm, 0.5, method="lower"))

    @cached_property
    def geometry(self) -> Geometry:
        """The stack's geometry, with one plane per slice.

        A tilted gantry shears the affine. Uneven steps show only in the thicknesses.
        """
        first, count = self.frames[0], len(self.frames)
        if not self.usual_step_mm:
            raise UnsuitableScanError(
                "A single slice without SliceThickness gives no millilitres",
                "Export it with its geometry, or send more.",
            )
        positions = np.array([frame.position_mm for frame in self.frames])
        affine = np.eye(4)
        affine[:3, 0] = np.multiply(first.orientation[:3], first.pixel_mm[1])
        affine[:3, 1] = np.multiply(first.orientation[3:], first.pixel_mm[0])
        affine[:3, 2] = (
            (positions[-1] - positions[0]) / (count - 1)
            if count > 1
            else _normal(first) * self.usual_step_mm
        )
        affine[:3, 3] = positions[0]
        thickness_mm = np.gradient(_heights(self.frames)) if count > 1 else None
        return Geometry.checked((count, *first.instance.size), LPS_TO_RAS @ affine, thickness_mm)

    def require_sound(self) -> None:
        """Refuse a stack that mixes patients or series, has a hole, or does not form a volume."""
        if count_patients(frame.instance.patient for frame in self.frames) > 1:
            raise UnsuitableScanError(
                "One series holds images of two patients", "Export each patient's scan again."
            )
        if self.has_repeats and len(self.series_uids) > 1:
            raise UnsuitableScanError(
                "Each file has its own series UID, and nothing else tells two series apart",
                "Export one series alone, or keep the series numbers when anonymising.",
            )
        if len({frame.intercept is None for frame in self.frames}) > 1:
            raise DamagedScanError(
                "Some slices of the series lack RescaleIntercept", "Export the whole series again."
            )
        if len(self.frames) > 1 and self.steps_mm.max() > self.usual_step_mm + HOLE_MM:
            after = self.frames[int(self.steps_mm.argmax())].instance.member.name
            raise DamagedScanError(
                f"Slices are missing: there is a hole of {self.steps_mm.max():.0f} mm "
                f"next to {after}, "
                f"where the usual step is {self.usual_step_mm:.3g} mm",
                "Copy or export the whole series again.",
            )
        offsets = (
            np.array([frame.position_mm for frame in self.frames]) - self.frames[0].position_mm
        )
        if len(offsets) > 2:
            heights = _heights(self.frames) - _heights(self.frames[:1])
            on_line = np.outer(heights / heights[-1], offsets[-1])
            if np.linalg.norm(offsets - on_line, axis=1).max() > OFF_LINE_MM:
                raise UnsuitableScanError(
                    "The slices are shifted against each other, so they form no volume",
                    "Export one plain reconstruction.",
                )

    def warnings(self) -> list[str]:
        """What a report should say about how this stack was put together."""
        warnings = []
        if len(self.frames) > 2 and np.ptp(self.steps_mm) > max(
            UNEVEN_SHARE * self.usual_step_mm, 0.11
        ):
            warnings.append(
                "Slices lie unevenly, "
                f"{self.steps_mm.min():.3g} to {self.steps_mm.max():.3g} mm apart; some may be "
                "missing. The figures use the true positions, and the NIfTI masks the mean step."
            )
        if self.acquisitions > 1:
            warnings.append(
                f"{self.acquisitions} overlapping acquisitions were joined. "
                "If the patient breathed between them, "
                "some lung is counted twice or not at all."
            )
        if len(self.series_uids) > 1:
            warnings.append(
                "Each file has its own series UID. They agree in all else, "
                "and were read as one series."
            )
        if self.duplicates:
            warnings.append(f"Repeated images that were left out: {self.duplicates}.")
        return warnings


def group_by[T, K](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """Collect the items that share a key, keeping their order."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def sort_into_stacks(frames: Sequence[Frame]) -> list[Stack]:
    """Find every stack that could be measured. Overlapping acquisitions count alone and joined."""
    series_of = _series_key(frames)
    by_layout: dict[Hashable, list[list[Frame]]] = defaultdict(list)
    for frame in frames:
        groups = by_layout[frame.instance.study_uid, series_of(frame), frame.instance.size]
        if group := next((g for g in groups[-8:] if _parallel(g[0], frame)), None):
            group.append(frame)
        else:
            groups.append([frame])
    stacks = []
    for group in chain.from_iterable(by_layout.values()):
        passes = _separate(group)
        stacks += passes
        if len(passes) > 1:
            stacks += [
                joined
                for joined in _joined(group)
                if all(joined.frames != p.frames for p in passes)
            ]
    return stacks


def _series_key(frames: Sequence[Frame]) -> Callable[[Frame], Hashable]:
    """Return a function that gives the same key for all frames of one series.

    Some anonymisers give each file its own series UID, and some its own series number too. Such
    files are one series if they agree in patient and in acquisition settings.
    """
    images = {(f.instance.series_uid, f.instance.series_number, f.position_mm) for f in frames}
    per_uid = Counter(series_uid for series_uid, _, _ in images)
    per_number = Counter(number for _, number, _ in images)

    def key(frame: Frame) -> Hashable:
        instance = frame.instance
        if per_uid[instance.series_uid] > 1:
            return instance.series_uid or instance.series_number
        number = instance.series_number if per_number[instance.series_number] > 1 else None
        settings = instance.tube_kv, frame.kind, frame.thickness_mm
        return number, instance.series_details, instance.patient, settings

    return key


def _joined(frames: list[Frame]) -> list[Stack]:
    """For each reconstruction whose acquisitions each cover a part, join them into one stack."""
    acquisitions = group_by(frames, lambda f: (f.kind, f.thickness_mm, f.acquisition))
    reconstructions: dict[Hashable, list[Stack]] = defaultdict(list)
    for ((_, kernel), thickness_mm, _), acquired in acquisitions.items():
        reconstructions[kernel, thickness_mm] += [
            part for part in _by_repeat(acquired) if len(part.frames) > 1
        ]
    joined = (_join(parts) for parts in reconstructions.values() if len(parts) > 1)
    return [stack for stack in joined if stack]


def _join(parts: list[Stack]) -> Stack | None:
    """Join parts from the lowest up, each time with the part that reaches furthest.

    Returns None if they do not form a longer volume.
    """
    like, step_mm = parts[0].frames[0], parts[0].usual_step_mm
    nearest_mm, furthest_mm = (steps * step_mm for steps in SEAM_STEPS)
    spans = sorted(((_heights(p.frames, like), p) for p in parts), key=lambda span: -span[0][0])
    frames: list[Frame] = []
    count, top = 0, spans[-1][0][0] - step_mm
    while spans and spans[-1][0][0] <= top + furthest_mm:
        in_reach = []
        while spans and spans[-1][0][0] <= top + furthest_mm:
            in_reach.append(spans.pop())
        heights, part = max(in_reach, key=lambda span: span[0][-1])
        if heights[-1] > top + nearest_mm:
            frames += compress(part.frames, heights > top + nearest_mm)
            count, top = count + 1, heights[-1]
    joined = Stack(frames, acquisitions=count)
    try:
        joined.require_sound()
    except ScanError:
        return None
    return joined if count > 1 else None


def _parallel(a: Frame, b: Frame) -> bool:
    """Whether two frames have the same orientation and pixel spacing."""
    return all(
        abs(p - q) < 0.005
        for p, q in zip(a.orientation + a.pixel_mm, b.orientation + b.pixel_mm, strict=True)
    )


def _separate(frames: list[Frame]) -> list[Stack]:
    """Separate the passes that cover the same range. Passes that follow one another are joined."""
    unique = {
        (f.instance.sop_instance_uid or id(f), f.index, f.position_mm, f.acquisition, f.kind): f
        for f in frames
    }
    passes = [sorted(unique.values(), key=lambda frame: frame.order)]
    keys: tuple[Callable[[Frame], Hashable], ...] = (
        lambda f: (f.kind, f.thickness_mm),
        lambda f: f.acquisition,
    )
    for key in keys:
        passes = list(chain.from_iterable(_chains(group, key) for group in passes))
    stacks = [stack for group in passes for stack in _by_repeat(group)]
    return [
        replace(stack, duplicates=stack.duplicates + len(frames) - len(unique)) for stack in stacks
    ]


def _chains(frames: list[Frame], key: Callable[[Frame], Hashable]) -> list[list[Frame]]:
    """Group by `key`, then join groups end to end wherever they don't overlap."""
    spans = sorted(
        ((_heights(group, frames[0]), group) for group in group_by(frames, key).values()),
        key=lambda span: span[0].min(),
    )
    chains: list[list[Frame]] = []
    tops: list[float] = []
    for heights, group in spans:
        highest = max(tops, default=0)
        fits = next((i for i, top in enumerate(tops) if _continues(heights, top, highest)), None)
        if fits is None:
            chains.append(group)
            tops.append(heights.max())
        else:
            chains[fits] += group
            tops[fits] = heights.max()
    return chains


def _continues(heights: NDArray[np.float64], top: float, highest_top: float) -> bool:
    """Whether a group starts where a chain ends. Neighbouring table positions may share a slice.

    A hole between them counts against it only if another chain reaches into that hole.
    """
    starts_above = heights.min() > top - SAME_PLACE_MM < heights.max() - 2 * SAME_PLACE_MM
    return bool(starts_above and (top == highest_top or heights.min() - top <= 2 * HOLE_MM))


def _by_repeat(frames: list[Frame]) -> list[Stack]:
    """Separate passes that no tag tells apart.

    The first image at each position belongs to the first pass, the second to the next, and so on.
    """
    frames = sorted(frames, key=lambda frame: frame.order)
    heights = _heights(frames)
    by_height = np.argsort(heights, kind="stable")
    places = np.empty(len(frames), int)
    places[by_height] = np.cumsum(np.diff(heights[by_height], prepend=-np.inf) > SAME_PLACE_MM)
    seen: Counter[int] = Counter()
    layers: dict[int, dict[int, Frame]] = defaultdict(dict)
    for frame, place in zip(frames, places, strict=True):
        layers[seen[place]][place] = frame
        seen[place] += 1
    whole = [layer for layer in layers.values() if 2 * len(layer) > len(seen)]
    strays = len(frames) - sum(map(len, whole))
    return [
        Stack([layer[place] for place in sorted(layer)], strays, has_repeats=len(layers) > 1)
        for layer in whole
    ]


def _normal(frame: Frame) -> NDArray[np.float64]:
    normal = np.cross(frame.orientation[:3], frame.orientation[3:])
    return np.asarray(normal / (np.linalg.norm(normal) or 1))


def _heights(frames: Sequence[Frame], like: Frame | None = None) -> NDArray[np.float64]:
    """Positions along the slices' normal."""
    return np.asarray(
        np.array([frame.position_mm for frame in frames]) @ _normal(like or frames[0])
    )
