"""Where the fissures lie, as the lobe network estimates from the shape of the lungs.

A fissure is held as a surface: for each line of cells along one axis, the position at which that
line crosses it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pandfog.image.arrays import Bytes, Floats
from pandfog.image.lobes import LEFT_LOWER, LEFT_UPPER, RIGHT_LOWER, RIGHT_MIDDLE, RIGHT_UPPER, Lobe
from pandfog.image.segments import SIDES
from pandfog.inference.anatomy import unfold
from pandfog.inference.bundle import LOBE_NETWORK, Bundle
from pandfog.inference.runtime import run_graph

SHAPE = (48, 32, 48)
"""The network's voxels, to which the lungs' box is stretched. Each is about 5 mm."""
STRAY_SHARE = 1e-4
"""This share of the lungs may lie beyond each face of their box, so that specks don't move it."""
STEPS_PER_VOXEL = 4
OUTSIDE_WEIGHT = 0.02
"""How much the logits count outside the lung. They carry a surface on to the lung's edge."""


class Fissure(NamedTuple):
    """A fissure, and the lobes that lie before and beyond it along an axis of the axial view."""

    axis: int
    before: tuple[Lobe, ...]
    beyond: Lobe

    @property
    def side(self) -> int:
        return self.beyond.lung.value


FISSURES = (
    Fissure(0, (RIGHT_MIDDLE,), RIGHT_UPPER),
    Fissure(1, (RIGHT_UPPER, RIGHT_MIDDLE), RIGHT_LOWER),
    Fissure(1, (LEFT_UPPER,), LEFT_LOWER),
)
"""The horizontal fissure and the two oblique ones, in the order of the network's logits."""


@dataclass(frozen=True)
class LungBox:
    """The box round both lungs, in cells, with its contents at twice the network's resolution."""

    start: Floats
    size: Floats
    contents: Bytes

    @classmethod
    def of(cls, mask: Bytes) -> Self:
        """Find the box of a mask in axial order, which must mark something."""
        step = max(1, min(mask.shape[1:]) // 96)
        marked = mask[:, ::step, ::step] > 0
        marked, step = (marked, step) if marked.any() else (mask > 0, 1)
        rows, columns = marked.sum(axis=2), marked.sum(axis=1)
        counts = rows.sum(axis=1), rows.sum(axis=0), columns.sum(axis=0)
        ends = [
            np.searchsorted(line.cumsum() / line.sum(), (STRAY_SHARE, 1 - STRAY_SHARE))
            for line in counts
        ]
        first, last = np.multiply(np.transpose(ends), (1, step, step)).astype(np.float32)
        size = last + 1 - first
        for axis, voxels in enumerate(SHAPE):
            centres = first[axis] + (np.arange(2 * voxels) + 0.5) * size[axis] / (2 * voxels)
            mask = mask.take(centres.astype(np.intp), axis)
        return cls(first, size, mask)

    def share(self, values: Sequence[int]) -> Floats:
        """For each of the network's voxels, how much of it has one of these values."""
        count = np.add.reduce([self.contents == value for value in values], dtype=np.uint8)
        count = count[::2] + count[1::2]
        count = count[:, ::2] + count[:, 1::2]
        return np.asarray((count[..., ::2] + count[..., 1::2]) / np.float32(8))


def network_input(right: Floats, left: Floats) -> Floats:
    """Stack each lung's share of the network's voxels with their positions in the box."""
    lines = (np.linspace(-1, 1, voxels, dtype=np.float32) for voxels in SHAPE)
    return np.stack([right, left, *np.meshgrid(*lines, indexing="ij")], axis=-1)


def estimate_fissures(lungs: Bytes, bundle: Bundle) -> list[Floats]:
    """Return the surface of each of `FISSURES`, in the cells of a lung mask in axial order."""
    box = LungBox.of(lungs)
    shares = {side.value: box.share([side.value]) for side in SIDES}
    owner = bundle.owner_of(LOBE_NETWORK)
    (folded,) = run_graph(owner, LOBE_NETWORK.graph, network_input(*shares.values()))
    logits = np.moveaxis(unfold(folded[None])[0], -1, 0)
    surfaces = []
    for fissure, beyond in zip(FISSURES, logits, strict=True):
        weight = shares[fissure.side] + OUTSIDE_WEIGHT
        if fissure.beyond is RIGHT_UPPER:  # The horizontal fissure ends at the oblique one.
            weight = np.where(logits[1] > 0, OUTSIDE_WEIGHT, weight)
        surface = _crossings(
            np.moveaxis(beyond, fissure.axis, 0), np.moveaxis(weight, fissure.axis, 0)
        )
        surface = box.start[fissure.axis] + box.size[fissure.axis] * surface
        for position, axis in enumerate(a for a in range(3) if a != fissure.axis):
            cells = (np.arange(lungs.shape[axis]) + 0.5 - box.start[axis]) / box.size[axis]
            surface = interpolated(surface, cells * SHAPE[axis] - 0.5, position)
        surfaces.append(surface)
    return surfaces


def interpolated(values: Floats, places: NDArray[np.floating], axis: int) -> Floats:
    """Sample a plane linearly along one axis. Beyond its ends, the last value holds."""
    places = places.clip(0, values.shape[axis] - 1)
    below, above = (values.take(f(places).astype(np.intp), axis) for f in (np.floor, np.ceil))
    return np.asarray(below + (above - below) * np.expand_dims(places % 1, 1 - axis), np.float32)


def _crossings(logits: Floats, weight: Floats) -> Floats:
    """For each line along the first axis, the share of it after which the logits are positive."""
    voxels, *lines = logits.shape
    size = logits[0].size, voxels * STEPS_PER_VOXEL
    fine_logits, fine_weight = (
        np.asarray(Image.fromarray(v.reshape(voxels, -1)).resize(size, Image.Resampling.BILINEAR))
        for v in (logits, weight.astype(np.float32))
    )
    totals = np.cumsum(fine_logits * fine_weight, axis=0)
    return np.asarray((totals.argmin(axis=0) + 1) / len(totals), np.float32).reshape(lines)
