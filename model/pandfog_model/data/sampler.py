"""The random batches that training draws from its scans."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from pandfog.inference.preprocessing import Preprocessing
from pandfog_model.data.augmentation.block import Block
from pandfog_model.data.augmentation.cropping import LESION_SHARE, Cube, Stack, cut_cube, cut_slices
from pandfog_model.data.batches import AnatomyBatch, Batch, Shares, cube_example, slice_example
from pandfog_model.data.training_scan import TrainingScan
from pandfog_model.recipe import Recipe

SLICE_COUNT_POWER = 0.65
"""A scan is drawn in proportion to its slice count raised to this power.

The power is below 1 because a new patient teaches more than a neighbouring slice does.
"""
UNLABELLED_WEIGHT = 0.35


def scan_weights(scans: Sequence[TrainingScan]) -> NDArray[np.float64]:
    """Return each scan's relative chance of being drawn, which is less without a lesion mask."""
    counts = np.array([len(scan.layers) for scan in scans])
    labelled = [scan.has_lesion for scan in scans]
    return np.asarray(counts**SLICE_COUNT_POWER * np.where(labelled, 1, UNLABELLED_WEIGHT))


class Sampler:
    """Draws augmented examples from scans, reproducibly.

    An example depends only on the seed, the step and its position in the batch. It is the same
    after a resume, and in whichever process draws it.
    """

    def __init__(self, scans: Sequence[TrainingScan], recipe: Recipe) -> None:
        self.sites = sorted({scan.site for scan in scans})
        self._scan_sites = np.array([scan.site for scan in scans])
        self._recipe, self._stack = recipe, Stack.of(scans, recipe.preprocessing)
        self._is_3d = recipe.network.task == "anatomy"
        self._weights = np.ones(len(scans)) if self._is_3d else scan_weights(scans)
        self._has_lesion = np.array([scan.has_lesion for scan in scans])

    def draw(
        self, step: int, places: range | None = None
    ) -> dict[str | None, Batch | AnatomyBatch]:
        """Return a step's batches by site, or a single pooled batch under the key None.

        `places` selects positions within each batch. By default, all are drawn.
        """
        config, settings = self._recipe.training, self._recipe.preprocessing
        rng = np.random.default_rng([config.seed, step])
        sites: Sequence[str | None] = [None]
        if rng.random() < np.interp(step, (0, config.steps), config.site_share):
            one = str(self._scan_sites[_choose(self._weights, 1, rng)[0]])
            sites = self.sites if config.sites_per_step == "all" else [one]
        full = config.augmentation == "full"
        shares = Shares(config.synthetic_share, config.severe_share) if full else None
        mine = np.array(places or range(config.batch))
        batches = {}
        for site in sites:
            weights = self._weights * (site is None or self._scan_sites == site)
            scans = _choose(weights, config.batch, rng)[mine]
            lenders = _choose(weights * (self._has_lesion + 1e-6), 1 + config.batch // 8, rng)
            seeds = rng.integers(2**32, size=(3, config.batch, 2), dtype=np.uint32)
            cut = partial(_cut, self._stack, size=config.crop, settings=settings, is_3d=self._is_3d)
            blocks, flags = cut(scans, seeds[0, mine], among=1.0)
            donors = None
            if full and not self._is_3d:  # Few examples get a transplant, so they share donors.
                donors, _ = cut(lenders, seeds[1, : len(lenders)], among=LESION_SHARE)
            batches[site] = _finish(blocks, flags, seeds[2, mine], mine, donors, shares, settings)
        return batches


def _choose(weights: NDArray[np.float64], count: int, rng: np.random.Generator) -> NDArray[np.intp]:
    return rng.choice(len(weights), count, p=weights / weights.sum())


@partial(jax.jit, static_argnames=("size", "settings", "is_3d"))
def _cut(
    stack: Stack,
    scans: Array,
    seeds: Array,
    *,
    among: float,
    size: int,
    settings: Preprocessing,
    is_3d: bool,
) -> tuple[Any, Array]:
    """Cut a block from each scan. Also says of each scan whether it is whole, or in 2D, flat."""
    keys = jax.random.wrap_key_data(seeds)
    if is_3d:
        cubes = _each(lambda scan, key: cut_cube(stack, scan, key, size, settings), scans, keys)
        return cubes, stack.is_whole[scans]
    slices = _each(lambda s, key: cut_slices(stack, s, key, size, settings, among), scans, keys)
    return slices, (stack.context[scans] == 0) | (stack.shape[scans, 0] == 1)


@partial(jax.jit, static_argnames="settings")
def _finish(
    blocks: Block | Cube,
    flags: Array,
    seeds: Array,
    places: Array,
    donors: Block | None,
    shares: Shares | None,
    settings: Preprocessing,
) -> Any:
    """Alter the blocks. This is compiled apart from `_cut`, so it does not depend on the data."""

    def example(block: Block | Cube, flag: Array, key: Array, place: Array) -> Any:
        if isinstance(block, Cube):
            return cube_example(block, flag, key, shares, settings)
        donor = jax.tree.map(lambda part: part[place % len(part)], donors)
        return slice_example(block, donor, flag, key, shares, settings)

    return _each(example, blocks, flags, jax.random.wrap_key_data(seeds), places)


def _each(function: Callable[..., Any], *arguments: Any) -> Any:
    """Map over examples: all at once on an accelerator, and one by one on a CPU.

    One by one, the alterations that an example does not get are skipped rather than discarded.
    """
    if jax.default_backend() == "cpu":
        return jax.lax.map(lambda one: function(*one), jax.tree.map(jnp.asarray, arguments))
    return jax.vmap(function)(*arguments)
