"""Labelled scans on the network's grid, and the random batches drawn from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from pandfog.arrays import Bytes, Floats
from pandfog.labels import Lesion
from pandfog.pipeline import prepare
from pandfog.preprocess import Preprocessing, network_input
from pandfog.slab import SLAB_SLICES, Slab
from pandfog_model import augment
from pandfog_model.manifest import UNLABELLED, Row
from pandfog_model.recipe import Recipe

LESION_CROP_SHARE = 0.5
LUNG_CROP_SHARE = 0.25
DECOY_SHARE = 0.35
BREATH_SHARE = 0.45
SLICE_COUNT_POWER = 0.65
"""Scans are drawn by this power of their slices: a new patient teaches more than a neighbouring slice."""


class Batch(NamedTuple):
    images: Floats
    targets: Floats
    known: Floats


@dataclass(frozen=True)
class TrainingScan:
    site: str
    slabs: list[Slab]
    masks: Bytes
    """Per pixel, the shares in 0..255 that are lung, lesion, ground glass, consolidation."""
    has_lung: NDArray[np.bool_]
    has_lesion: bool
    lung_slices: NDArray[np.intp]
    lesion_slices: NDArray[np.intp]

    @classmethod
    def load(cls, row: Row, settings: Preprocessing) -> Self:
        scan = row.load()
        with row.named_in_errors():
            prepared = prepare(scan.volume, settings)
            slabs = list(prepared.slabs())
        grid = prepared.grid
        shape = scan.volume.geometry.axial_shape
        lesion = np.zeros(shape, np.uint8) if scan.lesion is None else scan.lesion
        lung = np.full(shape, UNLABELLED, np.uint8) if scan.lung is None else scan.lung
        is_lung = ((lung > 0) & (lung != UNLABELLED)) | (lesion > 0)
        layers = is_lung, lesion > 0, lesion == Lesion.GROUND_GLASS, lesion == Lesion.CONSOLIDATION
        groups = [grid.members(index, scan.volume) for index in range(grid.shape[0])]
        masks = np.stack(
            [np.dstack([grid.resample([m[z] * np.uint8(255) for z in g]) for m in layers]) for g in groups]
        )
        present = masks.max(axis=(1, 2)) > 127
        return cls(
            site=row.site,
            slabs=slabs,
            masks=masks,
            has_lung=np.array([not (lung[g] == UNLABELLED).any() for g in groups]),
            has_lesion=scan.lesion is not None,
            lung_slices=np.flatnonzero(present[:, 0]),
            lesion_slices=np.flatnonzero(present[:, 1]),
        )

    def image(self, index: int) -> Floats:
        """Exactly what the served network is given for this slice, with channels last."""
        slab = self.slabs[index // SLAB_SLICES]
        return np.ascontiguousarray(network_input(slab.slices, index % SLAB_SLICES, slab.context).transpose(1, 2, 0))


class Sampler:
    """A step's batch depends on the seed and the step alone, so a resumed run sees what an unbroken one would."""

    def __init__(self, scans: Sequence[TrainingScan], recipe: Recipe) -> None:
        self.sites = sorted({scan.site for scan in scans})
        self._scans, self._recipe = scans, recipe
        self._weights = np.array([len(s.masks) ** SLICE_COUNT_POWER * (1 if s.has_lesion else 0.5) for s in scans])

    def draw(self, step: int) -> tuple[str | None, Batch]:
        """A batch of one site, with its name, or of all sites pooled, with None."""
        config = self._recipe.training
        rng = np.random.default_rng([config.seed, step])
        weights, site = self._weights, None
        if rng.random() < np.interp(step, (0, config.steps), config.site_share):
            site = self._scans[rng.choice(len(weights), p=weights / weights.sum())].site
            weights = weights * [scan.site == site for scan in self._scans]
        chosen = rng.choice(len(weights), config.batch, p=weights / weights.sum())
        examples = [self._example(self._scans[int(index)], rng) for index in chosen]
        return site, Batch(*map(np.stack, zip(*examples, strict=True)))

    def _example(self, scan: TrainingScan, rng: np.random.Generator) -> Batch:
        config, settings = self._recipe.training, self._recipe.preprocessing
        index, centre = _aim(scan, rng)
        has_lung = bool(scan.has_lung[index])
        image, masks = augment.crop(scan.image(index), scan.masks[index], centre, config.crop, rng)
        if rng.random() < BREATH_SHARE:
            image = augment.breathe(image, settings, rng)
        if has_lung and rng.random() < config.synthetic_share:
            augment.paint_opacity(image, masks, settings, rng)
        if has_lung and rng.random() < DECOY_SHARE:
            augment.paint_decoy(image, masks, settings, rng)
        image = augment.rescan(image, settings, rng)
        lung, lesion, ground_glass, consolidation = masks.transpose(2, 0, 1)
        kind_known, everywhere = np.minimum(ground_glass + consolidation, 1), np.ones_like(lung)
        targets = lung, lesion, np.minimum(consolidation / np.maximum(kind_known, 1e-3), 1)
        # Where a mask is missing, only what is marked as lesion is known: it is lesion, and it is lung.
        lung_known = everywhere if has_lung else (lesion > 0.9).astype(np.float32)
        lesion_known = everywhere if scan.has_lesion else (lesion > 0.9).astype(np.float32)
        return Batch(image, np.dstack(targets), np.dstack((lung_known, lesion_known, kind_known)))


def _aim(scan: TrainingScan, rng: np.random.Generator) -> tuple[int, Floats]:
    """A slice and a (column, row) in it: in a lesion, in lung, or anywhere."""
    luck = rng.random()
    for share, candidates, layer in (
        (LESION_CROP_SHARE, scan.lesion_slices, 1),
        (LESION_CROP_SHARE + LUNG_CROP_SHARE, scan.lung_slices, 0),
    ):
        if luck < share and len(candidates):
            index = int(rng.choice(candidates))
            return index, rng.choice(np.argwhere(scan.masks[index, :, :, layer] > 127))[::-1].astype(np.float32)
    # Neck and belly hold the air that is most easily taken for lung.
    lung_area = np.count_nonzero(scan.masks[:, ::8, ::8, 0], axis=(1, 2))
    odds = np.where(scan.has_lung & (lung_area <= 0.3 * lung_area.max()), 4.0, 1.0)
    slices, rows, columns, _ = scan.masks.shape
    return int(rng.choice(slices, p=odds / odds.sum())), (rng.uniform(0.2, 0.8, 2) * (columns, rows)).astype(np.float32)
