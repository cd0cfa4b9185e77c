"""Turning a block of a scan into one training example: its alterations, inputs and targets."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pandfog.image.segments import CONSOLIDATION_HU
from pandfog.inference.anatomy import UNSEEN, Part, Vote
from pandfog.inference.preprocessing import Preprocessing
from pandfog.inference.slab import GUIDE_STRIDE
from pandfog_model.data.augmentation import acquisition, lookalikes, opacities
from pandfog_model.data.augmentation.block import BACK, LEFT, UP, Block, Draws, mix, ramp
from pandfog_model.data.augmentation.cropping import Cube

USUAL_LESION_SHARE, SEVERE_WEIGHT = 0.04, 0.4
"""A crop with a larger share of lesion is weighted down in the loss, and a painted one further.

Otherwise one filled lung would outweigh all the small lesions in its batch.
"""
DENSITY_WEIGHT = 0.1
"""How firmly a lesion of unknown kind is taught the kind that its density suggests."""


class Batch(NamedTuple):
    """The lesion network's examples, each (batch, rows, columns, channels).

    The channels of `targets` are those of `Output`. `known` weights each target in the loss, and is
    0 where there is no label. `guide` stands in for the anatomy network's masks.
    """

    images: Array
    guide: Array
    targets: Array
    known: Array


class AnatomyBatch(NamedTuple):
    """The anatomy network's examples: cubes with a target for each `Part`, and for each `Vote`."""

    images: Array
    targets: Array
    known: Array
    votes: Array
    votes_known: Array


class Shares(NamedTuple):
    """A recipe's shares of examples with synthetic lesions, and with severe disease."""

    synthetic: float
    severe: float


def altered(block: Block, donor: Block | None, draws: Draws, shares: Shares) -> Block:
    """Apply each alteration to its share of the examples."""
    has_outline = block.outline_known.mean() > 0.8
    anywhere = {acquisition.breathe, acquisition.miscalibrate, acquisition.move}
    changes: list[tuple[float | Array, Callable[[Block, Draws], Block]]] = [
        (0.3, opacities.fade),
        (0.4, acquisition.breathe),
        (0.08, lookalikes.emphysema),
        (jnp.minimum(0.22, 1.5 * shares.severe), lookalikes.dependent_density),
        (
            0.65 * shares.synthetic,
            partial(opacities.transplant, donor=donor) if donor else opacities.haze,
        ),
        (0.35 * shares.synthetic, opacities.haze),
        (0.15, lookalikes.fissure),
        (0.2, lookalikes.bulge),
        # Painted fluid and airless lung differ in density, so they come after the calibration.
        (0.8, acquisition.miscalibrate),
        (0.2, acquisition.contrast),
        (jnp.minimum(0.1, 0.6 * shares.severe), opacities.solidify),
        (0.3 * shares.severe, opacities.diffuse),
        (shares.severe, opacities.consolidate),
        (0.3 * shares.severe, opacities.effusion),
        (0.12 * shares.severe, opacities.pneumonectomy),
        (0.04, lookalikes.pneumothorax),
        (0.1, lookalikes.chest_wall_air),
        (0.2, lookalikes.gut_gas),
        (0.25, lookalikes.surroundings),
        (0.08, acquisition.narrow_field),
        (0.15, acquisition.move),
    ]
    for share, change in changes:
        applies = draws.chance(share) & (has_outline | (change in anywhere))
        block = jax.lax.cond(applies, partial(change, draws=draws), lambda same: same, block)  # type: ignore[call-arg]
    return block


def slice_example(
    block: Block,
    donor: Block | None,
    is_flat: Array,
    key: Array,
    shares: Shares | None,
    settings: Preprocessing,
) -> Batch:
    """Make one example for the lesion network. Without `shares`, nothing is altered.

    `is_flat` says that the scan has no neighbouring slices, and so no anatomy either.
    """
    draws = Draws(key, block.hu.shape, block.spacing_mm)
    hu, emphasis = block.hu, jnp.ones(())
    if shares:
        block = altered(block, donor, draws, shares)
        hu, layout = acquisition.rescan(block, draws).hu, draws.uniform()
        hu = jnp.where(layout > 0.95, hu.at[0].set(hu[1]), hu)  # the end of a scan
        hu = draws.either(0.5, hu[::-1], hu)
        is_flat |= layout < 0.1
        hu = jnp.where(is_flat, hu[1], hu)
        emphasis = jnp.sqrt(USUAL_LESION_SHARE / (block.lesion[1].mean() + 1e-6)).clip(0.3, 1)
        emphasis *= jnp.where(block.severe, SEVERE_WEIGHT, 1)
    density_hu = block.soften(block.hu, 2.0)
    labelled = jnp.minimum(block.ground_glass + block.consolidation, 1)
    guessed = DENSITY_WEIGHT * (block.lesion - labelled).clip(0) * block.lesion_known
    by_density = jax.nn.sigmoid((density_hu - CONSOLIDATION_HU) / 60)
    solid = (block.consolidation + guessed * by_density) / (labelled + guessed + 1e-3)
    targets = block.lung, block.lesion, solid.clip(0, 1), block.effusion
    known = (
        block.outline_known,
        block.lesion_known * emphasis,
        (labelled + guessed) * emphasis,
        _effusion_known(block),
    )
    unguided = is_flat | (block.outline_known.mean() < 0.8)
    unguided |= draws.chance(jnp.where(block.severe, 0.03, 0.12))
    return Batch(
        images=jnp.moveaxis(_grey(hu, settings), 0, -1),
        guide=jnp.where(unguided, 1, _guide(block, jax.random.fold_in(key, 1))),
        targets=jnp.stack([target[1] for target in targets], -1),
        known=jnp.stack([weight[1] for weight in known], -1),
    )


def _guide(block: Block, key: Array) -> Array:
    """Imitate the anatomy network from the labels: coarse, a little off, and at times wrong.

    Its own output on scans that it was trained on would be too good to learn from.
    """

    def pooled(values: Array) -> Array:
        *leading, rows, columns = values.shape
        cells = rows // GUIDE_STRIDE, GUIDE_STRIDE, columns // GUIDE_STRIDE, GUIDE_STRIDE
        return values.reshape(*leading, *cells).mean(axis=(-3, -1))

    step_mm, row_mm, column_mm = block.spacing_mm
    spacing_mm = step_mm, GUIDE_STRIDE * row_mm, GUIDE_STRIDE * column_mm
    corners = block.place_mm[..., ::GUIDE_STRIDE, ::GUIDE_STRIDE]
    block = replace(block, spacing_mm=spacing_mm, place_mm=corners)
    lung, effusion, airless = map(pooled, (block.lung, block.effusion, ramp(block.hu, -450, -150)))
    draws = Draws(key, lung.shape, spacing_mm)
    beside = ramp(block.blur(lung + effusion, 10), 0.08, 0.2) * (1 - lung - effusion).clip(0)

    def patches(share: float, start: float) -> Array:
        return (
            draws.chance(share) * draws.uniform(0.4, 1) * ramp(draws.field(50), start, start + 0.5)
        )

    swapped = patches(0.12, -0.3) * (lung * airless - effusion)
    lung = (lung - swapped) * (1 - patches(0.2, 0) * airless) + patches(0.25, 0.7) * beside
    effusion = (effusion + swapped) * (1 - patches(0.25, 0))
    effusion += patches(0.1, 0.7) * beside * ramp(block.along(BACK), 0.2, 0.6)
    sigma_mm, steepness = draws.uniform(2.5, 4.2), draws.uniform(1, 2)
    masks = []
    for mask in (lung, effusion):
        blurred = block.blur(mask, sigma_mm)[1]
        wobble = draws.uniform(0, 0.2) * draws.field(20)[1] + draws.normal(0.06)
        blurred += 4 * blurred * (1 - blurred) * wobble
        masks.append(jnp.clip(0.5 + (blurred - 0.5) * steepness, 0, 1))
    return jnp.stack(masks, -1)


def cube_example(
    cut: Cube,
    is_whole: Array,
    key: Array,
    shares: Shares | None,
    settings: Preprocessing,
) -> AnatomyBatch:
    """Make one example for the anatomy network.

    The chest may be cut short, or turned as a wrong header would turn it. The votes are known only
    for a scan that `is_whole`.
    """
    block, seen, log_sizes = cut
    draws = Draws(key, block.hu.shape, block.spacing_mm)
    if shares:
        block = acquisition.rescan(altered(block, None, draws, shares), draws)
    # Most scans end a little beyond the lungs, and some within them.
    height = block.along(UP).mean(axis=(BACK, LEFT), keepdims=True)
    bottom = draws.either(0.15, draws.uniform(-1, 0.7), draws.uniform(-1.7, -0.95))
    top = draws.either(
        0.15, draws.uniform(jnp.maximum(bottom + 0.3, -0.7), 1), draws.uniform(1, 1.6)
    )
    lung = block.lung * seen
    seen &= (bottom < height) & (height < top)
    in_view = (lung * seen).sum() / (lung.sum() + 1)
    flips = jnp.array([draws.chance(share) for share in (0.08, 0.1, 0.25)])
    swap = draws.either(0.1, draws.uniform(1, 4), 0).astype(int)
    targets = {
        Part.LUNG: block.lung,
        Part.EFFUSION: block.effusion,
        Part.LEFT: jnp.where(flips[LEFT], 1 - block.left, block.left),
    }
    known = {
        Part.LUNG: block.outline_known,
        Part.EFFUSION: _effusion_known(block),
        Part.LEFT: block.near_lung(12) * (swap == 0),
    }
    layers = [jnp.where(seen, _grey(block.hu, settings), UNSEEN)]
    layers += [table[part] * seen for table in (targets, known) for part in Part]
    cube = jnp.stack(layers, -1)
    for axis in (UP, BACK, LEFT):
        cube = jnp.where(flips[axis], jnp.flip(cube, axis), cube)
    orders = (UP, BACK, LEFT), (BACK, UP, LEFT), (LEFT, BACK, UP), (UP, LEFT, BACK)
    cube = jax.lax.select_n(swap, *(cube.transpose(*order, 3) for order in orders))
    votes = jnp.array([*flips, swap > 0, *log_sizes, in_view])
    votes_known = jnp.where(swap > 0, jnp.arange(len(Vote)) == Vote.AXES_SWAPPED, True) & is_whole
    images, parts, parts_known = jnp.split(cube, (1, 1 + len(Part)), axis=-1)
    return AnatomyBatch(images, parts, parts_known, votes, votes_known)


def _effusion_known(block: Block) -> Array:
    """Lung is surely no effusion, even in a scan without an effusion mask."""
    return mix(block.effusion_known, 1, block.lung * block.outline_known)


def _grey(hu: Array, settings: Preprocessing) -> Array:
    return jnp.round(255 * ramp(hu, *settings.window_hu)) / 255
