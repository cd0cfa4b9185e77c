"""Synthetic disease of the kinds that the training data has too little of."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array

from pandfog_model.data.augmentation.block import BACK, UP, Block, Draws, mix, ramp, squeezed

FLUID_HU = (-8.0, 18.0)
AIRLESS_HU, ENHANCED_HU = (22.0, 60.0), (60.0, 145.0)
FAINTEST_DIFFUSE_HU = -640.0
"""A lung that is this dense throughout is ground glass. A shallow breath stays below it."""


def fade(block: Block, draws: Draws) -> Block:
    """Make the real lesions fainter, or denser. Their kind is then unknown."""
    inside = jnp.minimum(2 * block.soften(block.lesion, 2.5), 1) * _inner(block)
    hu = squeezed(block.hu, jnp.exp(draws.uniform(-0.9, 0.7) * inside), block.clear_hu)
    nothing = jnp.zeros_like(hu)
    return replace(block, hu=hu, ground_glass=nothing, consolidation=nothing)


def solidify(block: Block, draws: Draws) -> Block:
    """Make the cores of the real lesions airless, at densities down to those of fluid.

    Their ragged outline is then all that tells them from an effusion.
    """
    core = ramp(block.blur(block.lesion, draws.uniform(2, 6)), 0.35, draws.uniform(0.55, 0.9))
    share = core * _up_to_the_pleura(block, draws)
    hu = mix(block.hu, _tissue(block, draws, draws.uniform(-40, 55)), share)
    return _marked(replace(block, hu=hu), ramp(core, 0.6, 0.8) * block.lesion_known, solid=True)


def transplant(block: Block, draws: Draws, donor: Block) -> Block:
    """Lay another patient's lesions over this lung, with their own texture and outline."""
    lesion, inner = donor.lesion * donor.lesion_known, _inner(donor)
    near = jnp.minimum(1.6 * block.soften(lesion, 1.9), 1) * inner
    share = ramp(donor.hu, donor.clear_hu, 0) * near * draws.uniform(0.6, 1)
    hu = block.hu + share * jnp.minimum(2 * block.lung, 1) * jnp.maximum(-block.hu, 0)
    return _marked(replace(block, hu=hu), lesion * (inner > 0.3))


def haze(block: Block, draws: Draws) -> Block:
    """Paint patches of faint ground glass."""
    shape = draws.either(0.5, draws.field(45), draws.field(22)) + 0.25 * draws.field(9)
    region = jnp.clip(0.5 + (shape - draws.uniform(0.7, 1.8)) / draws.uniform(0.15, 0.6), 0, 1)
    share = (0.1 + 0.35 * draws.uniform() ** 2) * (1 + 0.2 * draws.field(10) + 0.2 * draws.field(3))
    hu = block.hu + region * share.clip(0, 1) * block.lung * jnp.maximum(30 - block.hu, 0)
    return _marked(replace(block, hu=hu), ramp(region, 0.4, 0.6), solid=False)


def diffuse(block: Block, draws: Draws) -> Block:
    """Fill most or all of the lungs with even ground glass."""
    region = draws.either(0.65, 1.0, _part_of_the_lungs(block, draws))
    level_hu = FAINTEST_DIFFUSE_HU + 340 * draws.uniform() ** 2
    level_hu += (
        draws.uniform(0, 25) * (draws.field(25) + 0.5) + draws.uniform(0, 25) * draws.grain()
    )
    # From an even fog over the lung's own texture, to one that leaves only the vessels.
    fogged = mix(block.hu, 30, (level_hu - block.clear_hu) / (30 - block.clear_hu))
    flat = draws.either(0.7, jnp.maximum(block.hu, level_hu), level_hu)
    filled = mix(fogged, flat, draws.uniform(-1, 1.6).clip(0, 1))
    hu = mix(block.hu, filled, region * block.lung)
    return _marked(replace(block, hu=hu, severe=jnp.array(True)), region, solid=False)


def consolidate(block: Block, draws: Draws) -> Block:
    """Make patches, a lobe, the back of both lungs or a whole lung airless."""
    region = _part_of_the_lungs(block, draws)
    level_hu = draws.either(0.25, draws.uniform(*ENHANCED_HU), draws.uniform(*AIRLESS_HU))
    tissue = _tissue(block, draws, level_hu) + draws.uniform(-8, 10).clip(0) * draws.field(12)
    airways = jnp.exp(-(draws.field(16) ** 2 + 0.3 * draws.field(22) ** 2) / 0.02)
    tissue -= draws.chance(0.4) * draws.uniform(200, 900) * airways * _inner(block)
    tissue = draws.either(0.5, jnp.maximum(tissue, block.hu), tissue)  # vessels show through
    some_air = jnp.clip(draws.uniform(0.8, 0.98) + draws.uniform(0, 0.12) * draws.field(5), 0, 1)
    share = region * _up_to_the_pleura(block, draws) * draws.either(0.25, some_air, 1)
    block = replace(block, hu=mix(block.hu, tissue, share), severe=jnp.array(True))
    return _marked(block, region, solid=True)


def effusion(block: Block, draws: Draws) -> Block:
    """Pour a crescent of fluid behind one lung or both, and maybe collapse the lung beside it."""
    height_mm = block.reach_mm[BACK] - block.place_mm[BACK]
    depth_mm = mix(block.depth_mm(from_back=True), height_mm, draws.uniform(0.1, 0.45))
    depth_mm += 90 * ramp(block.along(BACK), 0, -0.8) + draws.uniform(0, 3) * draws.field(40)
    thickness_mm = (12 + 60 * draws.uniform() ** 1.5) * (
        1 - draws.uniform(0, 0.7) * block.along(UP)
    )
    thickness_mm *= mix(jnp.ones(()), draws.uniform(0.5, 1.3), block.left)
    side = _side(block, draws, both_share=0.4)
    cover = _up_to_the_pleura(block, draws)
    band_mm = draws.uniform(-15, 22) + 6 * draws.field(35)
    collapsed = side * block.edge(thickness_mm + band_mm - depth_mm, 4) * ramp(band_mm, 0, 3)
    tissue = _tissue(block, draws, draws.uniform(35, 110))
    block = _marked(replace(block, hu=mix(block.hu, tissue, collapsed * cover)), collapsed, True)
    return _flooded(block, draws, side * block.edge(thickness_mm - depth_mm), cover)


def pneumonectomy(block: Block, draws: Draws) -> Block:
    """Replace one lung by the fluid that fills its place after surgery."""
    return _flooded(block, draws, _side(block, draws, 0), _up_to_the_pleura(block, draws))


def without_lung(block: Block, region: Array) -> Block:
    """Remove a region from the lung and its lesions, and make that a known label."""
    kept = 1 - region
    return replace(
        block,
        lung=block.lung * kept,
        lesion=block.lesion * kept,
        ground_glass=block.ground_glass * kept,
        consolidation=block.consolidation * kept,
        lesion_known=jnp.maximum(block.lesion_known, region),
    )


def _flooded(block: Block, draws: Draws, region: Array, cover: Array) -> Block:
    hu = mix(block.hu, _tissue(block, draws, draws.uniform(*FLUID_HU)), region * cover)
    fluid = jnp.minimum(block.effusion + region * block.lung, 1)
    block = replace(
        block, hu=hu, effusion=fluid, effusion_known=jnp.ones(()), severe=jnp.array(True)
    )
    return without_lung(block, region)


def _side(block: Block, draws: Draws, both_share: float | Array) -> Array:
    return draws.either(both_share, 1.0, draws.either(0.5, block.left, 1 - block.left))


def _part_of_the_lungs(block: Block, draws: Draws) -> Array:
    """Choose a whole lung, what lies beyond one or two planes, or patches."""

    def beyond(direction: Array) -> Array:
        direction /= jnp.linalg.norm(direction)
        start_mm = draws.uniform(-0.3, 0.6) * jnp.linalg.norm(direction * block.reach_mm)
        return jnp.subtract((direction[:, None, None, None] * block.place_mm).sum(axis=0), start_mm)

    def scattered(spread: float | Array) -> Array:
        return jnp.array([draws.normal(spread) for _ in range(3)])

    dependent = draws.chance(0.4)
    fissure = jnp.array([-0.65, 0.75, 0]) * draws.either(0.65, 1, -1) + scattered(0.2)
    level = jnp.array([1.0, 0, 0]) * draws.either(0.5, 1, -1) + scattered(0.1)
    direction = draws.either(0.55, fissure, draws.either(0.6, level, scattered(1.0)))
    depth_mm = beyond(jnp.where(dependent, jnp.array([0, 1.0, 0]) + scattered(0.08), direction))
    depth_mm = draws.either(0.2, jnp.minimum(depth_mm, beyond(scattered(1.0)) + 40), depth_mm)
    depth_mm += draws.uniform(-5, 12).clip(0) * draws.field(55)
    patches_mm = 15 * (draws.field(42) + 0.2 * draws.field(10) - draws.uniform(-0.2, 1))
    kind = draws.uniform()
    depth_mm = jnp.where(kind < 0.14, 99, jnp.where(kind < 0.3, patches_mm, depth_mm))
    both_share = jnp.where(kind < 0.14, 0, jnp.where(dependent, 0.8, 0.2))
    return _side(block, draws, both_share) * block.edge(depth_mm, draws.uniform(0, 5))


def _up_to_the_pleura(block: Block, draws: Draws) -> Array:
    """Return how fully each voxel is filled when the lung is.

    The lung's mask alone would leave a dark rim at the pleura. Real disease leaves none, and the
    network must mostly do without it.
    """
    darkest_hu = draws.uniform(-110, 10)
    rim = block.near_lung(3.5) * ramp(block.hu, darkest_hu, darkest_hu - 60)
    return jnp.maximum(block.lung, rim * draws.uniform(-0.3, 2.5).clip(0, 1))


def _tissue(block: Block, draws: Draws, level_hu: Array) -> Array:
    """Return an image of grainy soft tissue or fluid."""
    grain = block.soften(draws.grain(), draws.uniform(0.3, 0.9))
    return level_hu + draws.uniform(-5, 35).clip(0) * grain


def _inner(block: Block) -> Array:
    """Return the lung mask without its edge, which is partly chest wall."""
    return ramp(block.soften(block.lung, block.spacing_mm[BACK]), 0.7, 0.95)


def _marked(block: Block, region: Array, solid: bool | None = None) -> Block:
    """Label the lung within `region` as consolidation, as ground glass, or for None as either."""
    painted = region * block.lung
    ground_glass, consolidation = (
        kind * (1 - painted) for kind in (block.ground_glass, block.consolidation)
    )
    if solid:
        consolidation += painted
    elif solid is not None:
        ground_glass += painted * (1 - block.lesion)
    return replace(
        block,
        lesion=jnp.maximum(block.lesion, painted),
        ground_glass=ground_glass,
        consolidation=consolidation,
        lesion_known=jnp.maximum(block.lesion_known, painted),
    )
