"""The random batches that training draws from its scans."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pandfog.image.arrays import Floats
from pandfog.process.cores import thread_pool
from pandfog_model.data import augmentation, synthesis
from pandfog_model.data.training_scan import TrainingScan
from pandfog_model.recipe import Recipe

LESION_CROP_SHARE = 0.45
LUNG_CROP_SHARE = 0.3
BREATH_SHARE, FADE_SHARE, DECOY_SHARE, FISSURE_SHARE, MOTION_SHARE = 0.4, 0.25, 0.3, 0.15, 0.15
BULGE_SHARE = 0.3
TRANSPLANT_SHARE = 0.65
"""The share of synthetic lesions that are copied from another scan. The rest are painted."""
USUAL_LESION_SHARE = 0.04
"""A crop with a larger share of lesion than this is weighted down in the loss.

Otherwise one filled lung would outweigh all the small lesions in its batch.
"""
SLICE_COUNT_POWER = 0.65
"""A scan is drawn in proportion to its slice count raised to this power.

The power is below 1 because a new patient teaches more than a neighbouring slice does.
"""


class Batch(NamedTuple):
    """CT training examples. Each array is (batch, rows, columns, 3).

    The channels of `targets` are lung, lesion, and consolidation rather than ground glass. `known`
    weights each target in the loss, and is 0 where there is no label.
    """

    images: Floats
    targets: Floats
    known: Floats


def scan_weights(scans: Sequence[TrainingScan]) -> NDArray[np.float64]:
    """Return each scan's relative chance of being drawn, halved if it has no lesion mask."""
    return np.array(
        [len(scan.masks) ** SLICE_COUNT_POWER * (1 if scan.has_lesion else 0.5) for scan in scans]
    )


class Sampler:
    """Draws augmented crops from scans, reproducibly.

    An example depends only on the seed, the step and its position in the batch. It is the same
    after a resume, and in whichever process draws it.
    """

    def __init__(self, scans: Sequence[TrainingScan], recipe: Recipe) -> None:
        self.sites = sorted({scan.site for scan in scans})
        self._scans, self._recipe = scans, recipe
        self._weights = scan_weights(scans)

    def draw(self, step: int, places: range | None = None) -> dict[str | None, Batch]:
        """Return a step's batches by site, or a single pooled batch under the key None.

        `places` selects positions within each batch. By default, all are drawn.
        """
        config = self._recipe.training
        rng = np.random.default_rng([config.seed, step])
        sites: Sequence[str | None] = [None]
        if rng.random() < np.interp(step, (0, config.steps), config.site_share):
            sites = self.sites if config.sites_per_step == "all" else [self._scan(None, rng).site]
        batches = {}
        with thread_pool() as pool:
            for site in sites:
                seeds = rng.spawn(config.batch)
                mine = [seeds[place] for place in places or range(config.batch)]
                examples = pool.map(self._example, [site] * len(mine), mine)
                batches[site] = Batch(*map(np.stack, zip(*examples, strict=True)))
        return batches

    def _scan(self, site: str | None, rng: np.random.Generator) -> TrainingScan:
        weights = self._weights * [site in (None, scan.site) for scan in self._scans]
        return self._scans[rng.choice(len(weights), p=weights / weights.sum())]

    def _example(self, site: str | None, rng: np.random.Generator) -> Batch:
        """Draw one example. Its arrays have no batch axis."""
        scan = self._scan(site, rng)
        index, crop = self._crop(scan, rng.random(), rng)
        has_lung = bool(scan.has_lung[index])
        full = self._recipe.training.augmentation == "full"
        image = self._augmented(crop, has_lung, site, rng) if full else crop.image
        lung, lesion, ground_glass, consolidation = crop.masks.transpose(2, 0, 1)
        kind_known, everywhere = np.minimum(ground_glass + consolidation, 1), np.ones_like(lung)
        targets = lung, lesion, np.minimum(consolidation / np.maximum(kind_known, 1e-3), 1)
        # Without a mask, only pixels marked as lesion are known: they are both lesion and lung.
        lung_known = everywhere if has_lung else (lesion > 0.9).astype(np.float32)
        lesion_known = everywhere
        if not scan.has_lesion:
            # Skip the pixels that a teacher is unsure of, or training would reinforce its doubts.
            lesion_known = ((lesion > 0.9) | ((lesion < 0.1) & scan.taught)).astype(np.float32)
        if full:
            lesion_known = (
                lesion_known
                * crop.emphasis
                * max(0.3, min(1.0, (USUAL_LESION_SHARE / (float(lesion.mean()) + 1e-6)) ** 0.5))
            )
        return Batch(image, np.dstack(targets), np.dstack((lung_known, lesion_known, kind_known)))

    def _crop(
        self, scan: TrainingScan, draw: float, rng: np.random.Generator
    ) -> tuple[int, augmentation.Crop]:
        index, centre = _choose_centre(scan, draw, rng)
        warp = augmentation.warp(scan.masks.shape[1:3], centre, self._recipe.training.crop, rng)
        return index, warp(
            scan.image(index), scan.masks[index], scan.lungs(index), self._recipe.preprocessing
        )

    def _augmented(
        self, crop: augmentation.Crop, has_lung: bool, site: str | None, rng: np.random.Generator
    ) -> Floats:
        config = self._recipe.training
        if has_lung and rng.random() < FADE_SHARE:
            synthesis.fade(crop, rng)
        if rng.random() < BREATH_SHARE:
            augmentation.breathe(crop, rng)
        if has_lung:
            if rng.random() < config.synthetic_share:
                donor = self._scan(site, rng)
                if len(donor.lesion_slices) and rng.random() < TRANSPLANT_SHARE:
                    synthesis.transplant(crop, self._crop(donor, 0, rng)[1], rng)
                else:
                    synthesis.haze(crop, rng)
            for share, change in (
                (FISSURE_SHARE, synthesis.fissure),
                (BULGE_SHARE, synthesis.bulge),
                (config.severe_share, synthesis.consolidate),
                (DECOY_SHARE, synthesis.decoy),
            ):
                if rng.random() < share:
                    change(crop, rng)
            if config.spot_share and rng.random() < config.spot_share:
                synthesis.spots(crop, rng)
        if rng.random() < MOTION_SHARE:
            augmentation.move(crop, rng)
        return augmentation.rescan(crop, rng)


def _choose_centre(scan: TrainingScan, draw: float, rng: np.random.Generator) -> tuple[int, Floats]:
    """Choose a slice and a (column, row) in it: in a lesion, in lung, or anywhere.

    `draw` is a uniform random number in 0..1 that decides among the three.
    """
    for share, candidates, layer in (
        (LESION_CROP_SHARE, scan.lesion_slices, 1),
        (LESION_CROP_SHARE + LUNG_CROP_SHARE, scan.lung_slices, 0),
    ):
        if draw < share and len(candidates):
            index = int(rng.choice(candidates))
            pixel = rng.choice(np.argwhere(scan.masks[index, :, :, layer] > 127))
            return index, pixel[::-1].astype(np.float32)
    # Favour slices with little lung. The neck and abdomen hold the air that is most easily mistaken
    # for lung, and the organs that look most like an airless lobe.
    lung_area = np.count_nonzero(scan.masks[:, ::8, ::8, 0] > 127, axis=(1, 2))
    odds = np.where(scan.has_lung & (lung_area <= 0.4 * lung_area.max()), 3.0, 1.0)
    slices, rows, columns, _ = scan.masks.shape
    index = int(rng.choice(slices, p=odds / odds.sum()))
    return index, (rng.uniform(0.2, 0.8, 2) * (columns, rows)).astype(np.float32)
