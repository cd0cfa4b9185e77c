"""Synthetic findings that look like lung or like a lesion, and are not."""

from dataclasses import replace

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


def dependent_density(block: Block, draws: Draws) -> Block:
    """Press the air out of a thin, even band along the back of both lungs, as lying down does."""
    depth = block.depth_mm(from_back=True) / draws.uniform(7, 22)
    band = jnp.exp(-(depth ** draws.uniform(1, 2))) * (1 + draws.uniform(0, 0.2) * draws.field(40))
    band *= ramp(block.along(BACK), draws.uniform(-0.1, 0.3), 0.6) * block.lung
    pressed = squeezed(block.hu, jnp.exp(draws.uniform(0.4, 1.2) * band))
    veiled = mix(block.hu, 0, draws.uniform(0.08, 0.26) * band)
    return replace(block, hu=draws.either(0.5, pressed, veiled))


def emphysema(block: Block, draws: Draws) -> Block:
    """Thin the clear lung out, and open holes and bullae in it. All of that is still lung."""
    pattern = draws.either(0.5, draws.field(7), draws.field(28)) + 0.4 * block.along(UP)
    holes = ramp(pattern - draws.uniform(-0.3, 1.3), 0, 0.3)
    factor = draws.uniform(0.3, 1) * (1 - 0.93 * holes)
    clear = ramp(block.blur(block.lung - block.lesion, 1.5), 0.7, 1)
    return replace(block, hu=mix(block.hu, squeezed(block.hu, factor), clear))


def pneumothorax(block: Block, draws: Draws) -> Block:
    """Open a crescent of air in front of one lung, behind which the pleura is a fine line."""
    height_mm = block.reach_mm[BACK] + block.place_mm[BACK]
    depth_mm = mix(block.depth_mm(from_back=False), height_mm, draws.uniform(0.1, 0.5))
    depth_mm += 80 * ramp(block.along(BACK), 0.1, 0.8) + 3 * draws.field(40)
    inside_mm = draws.uniform(15, 65) - depth_mm
    side = draws.either(0.5, block.left, 1 - block.left)
    line = side * block.lung * jnp.exp(-((inside_mm + 1) ** 2)) * draws.uniform(0, 0.25)
    air = side * block.edge(inside_mm)
    hu = mix(mix(block.hu, 0, line), AIR_HU + 12 * draws.grain(), air * ramp(block.lung, 0.3, 1))
    return without_lung(replace(block, hu=hu), air)


def chest_wall_air(block: Block, draws: Draws) -> Block:
    """Spread air along the chest wall, in streaks or as a sheet."""
    closeness = block.blur(block.lung + block.effusion, 14)
    middle, half = draws.uniform(0.04, 0.22), draws.uniform(0.3, 0.8)
    sheet = ramp(abs(closeness / middle - 1 + 0.15 * draws.field(25)), half, 0.75 * half)
    streaks = ramp(abs(draws.field(20) + 0.3 * draws.field(6)), draws.uniform(0.2, 0.9), 0.1)
    air = draws.either(0.5, sheet * draws.either(0.5, 1, streaks), streaks * (closeness > 0.004))
    air *= ramp(draws.field(110) + draws.uniform(-0.3, 1.5), 0, 0.3)
    air *= _tissue_outside(block, draws.uniform(3, 8)) * ramp(block.hu, 250, 150)
    level_hu = draws.either(0.6, AIR_HU, draws.uniform(-950, -720))
    return replace(block, hu=mix(block.hu, level_hu + draws.uniform(0, 50) * draws.grain(), air))


def gut_gas(block: Block, draws: Draws) -> Block:
    """Paint a stomach with a fluid level, and loops of bowel, close under the lungs."""
    tissue = _tissue_outside(block, draws.uniform(2, 7))
    low = (block.along(UP) < 0) & (abs(block.along(LEFT)) < 0.75) & (abs(block.along(BACK)) < 0.6)
    under_lung = block.blur(block.lung, 20) > 0.05
    offsets_mm = draws.offsets_mm(block, tissue * (0.2 + 0.4 * low + 0.4 * low * under_lung))
    radii_mm = jnp.array([draws.uniform(12, 60) for _ in range(3)])
    radius = jnp.linalg.norm(offsets_mm / radii_mm[:, None, None, None], axis=0)
    stomach = block.edge((1 - radius - 0.1 * draws.field(30)) * radii_mm.min(), 2)
    stomach *= block.edge(draws.uniform(0, 1.5) * radii_mm[BACK] - offsets_mm[BACK])
    loops = block.edge(10 * (draws.field(24) - draws.uniform(1, 3)), 2) * low
    level_hu = draws.either(0.75, AIR_HU, draws.uniform(-980, -800))
    gas = level_hu + draws.uniform(5, 35) * draws.grain()
    return replace(block, hu=mix(block.hu, gas, tissue * jnp.maximum(stomach, loops)))


def surroundings(block: Block, draws: Draws) -> Block:
    """Replace what lies round the patient by bedding, and by a table behind or in front."""
    solid = jnp.maximum(ramp(block.hu, -500, -300), block.near_lung(4))
    outside = ramp(block.blur(solid, 6), 0.25, 0.1) * (1 - block.near_lung(12))
    folds = jnp.exp(-((draws.field(16) / draws.uniform(0.08, 0.3)) ** 2))
    bedding = draws.uniform(0, 130) + draws.uniform(0, 200) * folds
    bedding *= ramp(draws.field(60) + draws.uniform(-1.5, 1), 0, 0.3)
    away_mm = block.place_mm[BACK] * draws.either(0.5, 1, -1) + block.place_mm[LEFT] ** 2 / 900
    table = block.edge(2 - abs(away_mm - block.reach_mm[BACK] - draws.uniform(35, 70)))
    painted = AIR_HU + bedding + draws.uniform(0, 1200) * table + 8 * draws.grain()
    return replace(block, hu=mix(block.hu, painted, outside))


def bulge(block: Block, draws: Draws) -> Block:
    """Paint a wide aorta, its arch or a large heart, which pushes into the lung."""
    central = (abs(block.along(LEFT)) < 0.35) & (abs(block.along(BACK)) < 0.6)
    offsets_mm = draws.offsets_mm(block, border := central * (abs(block.lung - 0.5) < 0.3))
    width_mm = draws.uniform(12, 26)
    stretch = jnp.array([draws.uniform(1, 4), draws.either(0.5, 1, draws.uniform(1.2, 2.5)), 1])
    radius_mm = jnp.linalg.norm(offsets_mm / stretch[:, None, None, None], axis=0)
    inside = block.edge(width_mm - radius_mm, 1.5) * (block.hu < 200) * border.any()
    level_hu = draws.either(0.8, draws.uniform(25, 60), draws.uniform(150, 350))
    hu = mix(block.hu, level_hu + draws.uniform(0, 20) * draws.grain(), inside)
    return without_lung(replace(block, hu=hu, effusion=block.effusion * (1 - inside)), inside)


def fissure(block: Block, draws: Draws) -> Block:
    """Paint a fissure that lies almost parallel to the slice.

    It looks hazy, but has moved or vanished in slices a few millimetres away.
    """
    middle = len(block.hu) // 2
    height_mm = draws.uniform(2, 6) * draws.field(70)[middle] + draws.normal(2)
    levels_mm = (jnp.arange(len(block.hu)) - middle)[:, None, None] * block.spacing_mm[UP]
    share = jnp.exp(-(((height_mm - levels_mm) / draws.uniform(0.7, 1.6)) ** 2))
    share *= draws.uniform(0.04, 0.16) * ramp(draws.field(100), 0, 0.5) * block.lung
    return replace(block, hu=block.hu + share * jnp.maximum(-block.hu, 0))


def _tissue_outside(block: Block, gap_mm: Array) -> Array:
    """Mark the tissue that lies under the skin, and at least `gap_mm` from the lungs."""
    body = jnp.maximum(ramp(block.hu, -500, -250), block.lung)
    return ramp(block.blur(body, 3), 0.85, 0.97) * (1 - block.near_lung(gap_mm))
