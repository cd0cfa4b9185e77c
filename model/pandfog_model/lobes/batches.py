"""The random batches that training draws from its lobe masks."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from pandfog.image.arrays import Bytes, Floats
from pandfog.image.lobes import FIVE_LOBES, LUNG_OF_LOBE
from pandfog.image.segmentation import look_up
from pandfog.image.segments import SIDES
from pandfog.inference.fissures import FISSURES, LungBox, network_input
from pandfog_model.lobes.manifest import LobeRow
from pandfog_model.recipe import LobeTraining

VOXEL_MM, MARGIN = 2.5, 5
CUT_SHARE, ONE_LUNG_SHARE, BITTEN_SHARE = 0.08, 0.03, 0.25
"""The shares of examples that are cut short, that lack a lung, and that lack patches of lung."""


class LobeBatch(NamedTuple):
    """Lung shapes, and for each fissure the share of every voxel's lung that lies beyond it."""

    images: Floats
    targets: Floats
    known: Floats


def load_shape(row: LobeRow) -> Bytes:
    """Read a row's lobes in voxels of about `VOXEL_MM`, cut to the lungs."""
    volume, lobes = row.load()
    box = LungBox.of(lobes)
    for axis, step_mm in enumerate(volume.geometry.axial_spacing_mm):
        offsets = np.arange(0.5, box.size[axis], VOXEL_MM / step_mm)
        lobes = lobes.take((box.start[axis] + offsets).astype(np.intp), axis)
    return np.pad(lobes, MARGIN)


class LobeSampler:
    """Draws altered lung shapes. One depends only on the seed, the step and its position."""

    def __init__(self, shapes: Sequence[Bytes], config: LobeTraining) -> None:
        self._shapes, self._config = shapes, config

    def draw(self, step: int, places: range | None = None) -> dict[str | None, LobeBatch]:
        """Return a step's batch under the key None. `places` selects positions within it."""
        seeds = np.random.default_rng([self._config.seed, step]).spawn(self._config.batch)
        examples = (self._example(seeds[place]) for place in places or range(self._config.batch))
        return {None: LobeBatch(*map(np.stack, zip(*examples, strict=True)))}

    def _example(self, rng: np.random.Generator) -> LobeBatch:
        lobes, jitter = self._shapes[int(rng.integers(len(self._shapes)))], self._config.jitter
        box = LungBox.of(_damaged(_warped(lobes, jitter, rng), rng) if jitter else lobes)
        shares = {lobe: box.share([lobe.value]) for lobe in FIVE_LOBES}
        lungs = [
            np.sum([s for lobe, s in shares.items() if lobe.lung is side], 0) for side in SIDES
        ]
        beyond = np.stack([shares[fissure.beyond] for fissure in FISSURES], -1)
        before = np.stack([np.sum([shares[b] for b in f.before], 0) for f in FISSURES], -1)
        known = before + beyond
        return LobeBatch(network_input(*lungs), beyond / np.maximum(known, 0.01), known)


def _field(shape: tuple[int, ...], cells: int, rng: np.random.Generator) -> Floats:
    """Draw smooth noise of unit variance, with about this many bumps along each axis."""
    weights = [
        np.exp(-((np.linspace(0, cells, n)[:, None] - np.arange(cells + 1)) ** 2)) for n in shape
    ]
    slices, rows, columns = (np.float32(w / np.linalg.norm(w, axis=1)[:, None]) for w in weights)
    noise = rng.standard_normal((cells + 1,) * 3, np.float32)
    return np.tensordot(slices, rows @ noise @ columns.T, 1)


def _warped(lobes: Bytes, strength: float, rng: np.random.Generator) -> Bytes:
    """Turn, shear and bend a shape. It is never mirrored, because the two lungs differ."""
    lines = np.ix_(*(np.arange(n, dtype=np.float32) - n // 2 for n in lobes.shape))
    matrix = np.eye(3, dtype=np.float32) + np.float32(strength * rng.normal(0, 0.04, (3, 3)))
    bend = np.float32(strength * rng.uniform(0, 2))
    index = np.zeros(lobes.shape, np.int32)
    for size, (up, back, left) in zip(lobes.shape, matrix, strict=True):
        places = bend * _field(lobes.shape, 3, rng)
        places += up * lines[0] + back * lines[1] + (size // 2 + 0.5)
        places += left * lines[2]
        index = index * size + places.astype(np.int32).clip(0, size - 1)
    return np.asarray(lobes.take(index))


def _damaged(lobes: Bytes, rng: np.random.Generator) -> Bytes:
    """Alter a shape as another outliner, a missed lesion, surgery or a short scan would."""
    rows, cross = (
        lobes.reshape(-1, lobes.shape[2]),
        cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3)),
    )
    if rng.random() < 0.4:
        rows = np.where(rows, rows, cv2.dilate(rows, cross))
    if rng.random() < 0.4:
        rows = rows * (cv2.erode(rows, cross) > 0)
    lobes = rows.reshape(lobes.shape)
    if rng.random() < BITTEN_SHARE:
        lobes = lobes * (_field(lobes.shape, 10, rng) < rng.uniform(1.6, 2.6))
    if rng.random() < ONE_LUNG_SHARE:
        lobes = lobes * (look_up(LUNG_OF_LOBE, lobes) == rng.choice([s.value for s in SIDES]))
    if rng.random() < CUT_SHARE:
        bottom, top = (len(lobes) * rng.uniform(-0.1, 0.3, 2).clip(0)).astype(int)
        lobes = lobes[bottom : len(lobes) - top]
    return lobes
