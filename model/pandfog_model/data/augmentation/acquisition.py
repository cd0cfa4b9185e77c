"""Alterations that imitate other scanners and protocols."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from pandfog_model.data.augmentation.block import (
    AIR_HU,
    BACK,
    LEFT,
    UP,
    Block,
    Draws,
    mix,
    ramp,
    squeezed,
)
from pandfog_model.data.augmentation.opacities import without_lung

DENSEST_CLEAR_HU = -730.0
"""The usual density of a clear lung after the shallowest breath."""


def breathe(block: Block, draws: Draws) -> Block:
    """Imitate a deeper or shallower breath, with the least air at the patient's back.

    A shallow breath makes the lung hazy, and the network must learn that this is not a lesion.
    """

    def tissue_to_air(hu: Array | float) -> Array:
        return jnp.maximum(hu - AIR_HU, 20) / -hu

    most = jnp.log(tissue_to_air(DENSEST_CLEAR_HU) / tissue_to_air(block.clear_hu))
    change = draws.uniform(-0.3, most.clip(0, 0.9))
    slope = draws.uniform(0, 0.45) * (block.along(BACK) + 0.25 * draws.field(70)).clip(-1.2, 1.2)
    hu = mix(block.hu, squeezed(block.hu, jnp.exp(change + slope)), ramp(block.hu, -100, -200))
    return replace(block, hu=hu, clear_hu=squeezed(block.clear_hu, jnp.exp(change)))


def contrast(block: Block, draws: Draws) -> Block:
    """Brighten the heart, the vessels, the organs and airless lung, as contrast medium does."""
    soft = ramp(block.soften(block.hu, 1.5), -20, 25) * (1 - block.effusion)
    radius = jnp.hypot(block.along(LEFT) / 0.6, (block.along(BACK) + 0.15) / 0.7)
    central = ramp(radius + 0.08 * draws.field(40), 1.05, 0.95) * (1 - block.lung)
    chambers = ramp(draws.field(38) + draws.uniform(0, 1.5) + block.along(UP).clip(-2, 0), 0, 0.2)
    blood_hu = draws.uniform(70, 350)
    gain_hu = central * mix(draws.uniform(20, 70), blood_hu, chambers) + draws.uniform(0, 20)
    gain_hu += block.lesion * draws.uniform(10, 70)
    vessels = ramp(block.hu, -600, 0) * (block.lung - block.lesion).clip(0)
    return replace(block, hu=block.hu + soft * gain_hu + 0.7 * vessels * blood_hu)


def miscalibrate(block: Block, draws: Draws) -> Block:
    """Shift the densities of air and water, and bend the scale between them."""
    exponent, air_hu, water_hu = jnp.exp(draws.normal(0.05)), draws.normal(15), draws.normal(18)

    def shifted(hu: Array) -> Array:
        scale = jnp.maximum(1 + hu / 1024, 1e-4) ** exponent
        return 1024 * (scale - 1) + mix(air_hu, water_hu, scale)

    return replace(block, hu=shifted(block.hu), clear_hu=shifted(block.clear_hu))


def move(block: Block, draws: Draws) -> Block:
    """Add motion ghosting, like the doubled vessels near a beating heart."""
    pixels = 4.5 / block.spacing_mm[LEFT]
    shift = jnp.array([jnp.round(draws.uniform(-pixels, pixels)) for _ in range(2)], int)
    share = ramp(draws.field(70), 0.2, 1.2) * draws.uniform(0.25, 0.5)
    return replace(block, hu=mix(block.hu, jnp.roll(block.hu, shift, (BACK, LEFT)), share))


def narrow_field(block: Block, draws: Draws) -> Block:
    """Cut the image to a round or square field of view that barely holds the lungs, or does not."""
    back, left = (abs(block.place_mm[axis] + draws.normal(12)) for axis in (BACK, LEFT))
    square_mm = jnp.maximum(back * draws.uniform(1, 1.4), left)
    radius_mm = draws.either(0.6, jnp.hypot(back, left), square_mm)
    outside = block.edge(radius_mm - block.reach_mm[LEFT] * draws.uniform(0.9, 1.25))
    hu, effusion = mix(block.hu, -1024, outside), block.effusion * (1 - outside)
    return without_lung(replace(block, hu=hu, effusion=effusion), outside)


def rescan(block: Block, draws: Draws) -> Block:
    """Imitate another slice thickness and plane, kernel and dose."""

    def thickened(hu: Array) -> Array:
        axis = draws.either(0.6, UP, draws.either(0.5, BACK, LEFT))  # axial, coronal or sagittal
        sigma_mm = jnp.where(axis == UP, draws.uniform(1.5, 3.5), draws.uniform(0.8, 2.2))
        return block.blur(hu, sigma_mm * (jnp.arange(3) == axis))

    hu = jax.lax.cond(draws.chance(0.35), thickened, lambda same: same, block.hu)
    pixel_mm, width = block.spacing_mm[LEFT], draws.uniform(0.3, 0.8)
    sharpening = draws.either(0.6, draws.uniform(-0.7, 1.6), 0.35)  # interpolation has blurred it
    hu += sharpening * (hu - block.soften(hu, draws.uniform(0.6, 1.2) * pixel_mm))
    noise = block.soften(draws.grain(), width * pixel_mm) * jnp.maximum(1, 3.5 * width - 0.3)
    hu += draws.uniform(-45, 50).clip(0) * noise + draws.normal(3)
    return replace(block, hu=jnp.minimum(hu, draws.either(0.2, draws.uniform(150, 400), 3000)))
