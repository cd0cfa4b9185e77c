"""Cutting randomly warped blocks out of the training scans, which are held on the device."""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pandfog.inference.preprocessing import Preprocessing
from pandfog_model.data.augmentation.block import BACK, LEFT, UP, Block, Draws
from pandfog_model.data.training_scan import Layer, TrainingScan

CENTRES = 4000
LESION_SHARE, LUNG_SHARE = 0.45, 0.3
"""The shares of a scan's crops that lie on a lesion, and on lung. The rest lie anywhere."""
WRONG_SCALE_SHARE = 0.14


class Stack(NamedTuple):
    """All scans, with their rows end to end. Every field but the first has one entry a scan."""

    rows: Array
    first_row: Array
    shape: Array
    spacing_mm: Array
    context: Array
    middle: Array
    reach_mm: Array
    clear_hu: Array
    effusion_known: Array
    is_whole: Array
    centres: Array

    @classmethod
    def of(cls, scans: Sequence[TrainingScan], settings: Preprocessing) -> Self:
        shapes: Any = np.array([scan.layers.shape[:3] for scan in scans])
        ends = np.cumsum(shapes[:, UP] * shapes[:, BACK])
        starts = np.concatenate([[0], ends[:-1]])
        rows = np.zeros((ends[-1], shapes[:, LEFT].max(), len(Layer)), np.uint8)
        for scan, start, end, columns in zip(scans, starts, ends, shapes[:, LEFT], strict=True):
            rows[start:end, :columns] = scan.layers.reshape(-1, columns, len(Layer))
        spacing_mm = np.array([scan.spacing_mm for scan in scans])
        first, last = np.moveaxis(np.array([scan.lung_bounds() for scan in scans]), 1, 0)
        values = (
            rows,
            starts,
            shapes,
            spacing_mm,
            [scan.context for scan in scans],
            (first + last) / 2,
            np.maximum((last - first) / 2 * spacing_mm, 60),
            [scan.clear_hu(settings) for scan in scans],
            [scan.effusion_known for scan in scans],
            [scan.is_whole() for scan in scans],
            [_centres(scan) for scan in scans],
        )
        return cls(*(jnp.asarray(np.asarray(value)) for value in values))


class Cube(NamedTuple):
    """A block for the anatomy network."""

    block: Block
    seen: Array
    """Which of its voxels lie within the scan's length."""
    log_sizes: Array
    """The logarithms of how much it is enlarged, across the slices and along the body."""


def _centres(scan: TrainingScan) -> np.ndarray:
    """Draw the voxels on which a scan's crops may be centred: those in lesions come first."""
    rng, shape = np.random.default_rng(0), scan.layers.shape[:3]
    lung = scan.layers[:, ::2, ::2, Layer.LUNG] > 127
    # Favour slices with little lung. The neck and abdomen hold the air that is most easily mistaken
    # for lung, and the organs that look most like an airless lobe.
    area = lung.sum(axis=(1, 2))
    odds = np.where(area <= 0.4 * area.max(), 2.0, 1.0)
    centres = rng.uniform(0.2, 0.8, (CENTRES, 3)) * shape
    centres[:, UP] = rng.choice(len(odds), CENTRES, p=odds / odds.sum())
    lesion = scan.layers[:, ::2, ::2, Layer.LESION] > 127
    for share, marked in ((LESION_SHARE + LUNG_SHARE, lung), (LESION_SHARE, lesion)):
        if marked.any():
            voxels = np.argwhere(marked)
            # Every slice is as likely as any other, however little is marked in it.
            odds = 1 / marked.sum(axis=(1, 2))[voxels[:, UP]]
            chosen = rng.choice(voxels, round(share * CENTRES), p=odds / odds.sum())
            centres[: len(chosen)] = chosen * (1, 2, 2)
    return centres.astype(np.int32)


def cut_slices(
    stack: Stack, scan: Array, key: Array, size: int, settings: Preprocessing, among: float = 1
) -> Block:
    """Cut a slice and its two context slices, rotated, scaled, mirrored and bent.

    `among` is the share of the scan's centres to draw from, counting from the first.
    """
    pixel_mm = settings.pixel_mm
    spacing_mm = (settings.context_mm or pixel_mm, pixel_mm, pixel_mm)
    draws = Draws(key, (1, size, size), spacing_mm)
    near = stack.centres[scan, draws.uniform(0, among * CENTRES).astype(int)]
    slices, extent = stack.shape[scan, UP], stack.shape[scan, 1:]
    inset = jnp.minimum(0.42 * size, extent / 2)
    shift = size * jnp.array([draws.uniform(-0.35, 0.35) for _ in range(2)])
    centre = jnp.clip(near[1:] + shift, inset, extent - inset)
    angle = draws.either(0.04, draws.uniform(-np.pi, np.pi), draws.normal(0.18))
    zoom, bend = draws.uniform(-0.25, 0.22), draws.uniform(0, 5)
    line = jnp.arange(size) - size / 2
    down = line[:, None] * jnp.exp(zoom + draws.uniform(-0.1, 0.1))
    across = line * jnp.exp(zoom + draws.uniform(-0.1, 0.1)) * draws.either(0.5, -1, 1)
    row, column = (
        middle + offset + bend * draws.field(45 * pixel_mm)
        for middle, offset in zip(centre, _rotated(down, across, angle), strict=True)
    )
    step = stack.context[scan] * draws.either(0.08, 2, 1)
    level = jnp.clip(near[UP] + step * jnp.arange(-1, 2), 0, slices - 1)[:, None, None]
    places = jnp.stack(jnp.broadcast_arrays(level, row, column))
    return _block(stack, scan, places, (BACK, LEFT), spacing_mm, settings)


def cut_cube(stack: Stack, scan: Array, key: Array, size: int, settings: Preprocessing) -> Cube:
    """Cut a cube round the lungs, in a patient of another build and posture."""
    voxel_mm = settings.pixel_mm
    spacing_mm = (voxel_mm,) * 3
    draws = Draws(key, (size,) * 3, spacing_mm)
    wider = draws.uniform(-0.17, 0.15) + draws.chance(WRONG_SCALE_SHARE) * draws.uniform(-0.8, 0.7)
    longer = draws.uniform(-0.25, 0.2) + draws.chance(WRONG_SCALE_SHARE) * draws.uniform(-1.6, 0.8)
    growth = longer, wider + draws.uniform(-0.13, 0.13), wider + draws.uniform(-0.08, 0.08)
    lines = jnp.meshgrid(*[(jnp.arange(size) - size / 2) * voxel_mm] * 3, indexing="ij")
    up, back, left = (line / jnp.exp(grown) for line, grown in zip(lines, growth, strict=True))
    back, left = _rotated(back, left, draws.normal(draws.either(0.1, 0.4, 0.12)))
    up, back = _rotated(up, back, draws.normal(0.1))
    up, left = _rotated(up, left, draws.normal(0.07))
    up += draws.normal(draws.either(0.15, 110, 25))
    back, left = back + draws.normal(22), left + draws.normal(15)
    # Collapse and resection pull the mediastinum aside and raise one dome of the diaphragm.
    reach_mm = stack.reach_mm[scan]
    inside = jnp.exp(-((left / 80) ** 2) - ((back + 20) / 85) ** 4 - (up / 170) ** 2)
    left += draws.chance(0.25) * draws.uniform(-50, 50) * inside
    dome_mm = draws.either(0.5, -0.55, 0.55) * reach_mm[LEFT]
    dome = jnp.exp(-(((left - dome_mm) / 70) ** 2) - ((up + 0.4 * reach_mm[UP]) / 100) ** 2)
    up -= draws.chance(0.3) * draws.uniform(-25, 65) * dome
    coarse_mm, fine_mm = draws.uniform(0, 11), draws.uniform(0, 3)
    bent_mm = [
        offset + coarse_mm * draws.field(90) + fine_mm * draws.field(30)
        for offset in (up, back, left)
    ]
    places = jnp.stack(
        [
            stack.middle[scan, axis] + offset / stack.spacing_mm[scan, axis]
            for axis, offset in enumerate(bent_mm)
        ]
    )
    last = stack.shape[scan, UP] - 1
    seen = (places[UP] > -0.5) & (places[UP] < last + 0.5)
    places = places.at[UP].set(places[UP].clip(0, last))
    block = _block(stack, scan, places, (UP, BACK, LEFT), spacing_mm, settings)
    return Cube(block, seen, jnp.array([wider, longer]))


def _rotated(first: Array, second: Array, angle: Array) -> tuple[Array, Array]:
    cosine, sine = jnp.cos(angle), jnp.sin(angle)
    return cosine * first - sine * second, sine * first + cosine * second


def _block(
    stack: Stack,
    scan: Array,
    places: Array,
    between: tuple[int, ...],
    spacing_mm: tuple[float, float, float],
    settings: Preprocessing,
) -> Block:
    """Sample a scan at `places`, interpolating along the axes in `between`. Beyond it lies air."""
    shape = stack.shape[scan][:, None, None, None]
    floor = jnp.floor(places)
    total = jnp.zeros(())
    for corner in product(*((0, 1) if axis in between else (0,) for axis in range(3))):
        index = floor.astype(int) + np.array(corner)[:, None, None, None]
        weight = ((1 - abs(places - index)) * (index >= 0) * (index < shape)).prod(axis=0)
        level, row, column = jnp.clip(index, 0, shape - 1)
        voxels = stack.rows[stack.first_row[scan] + level * shape[BACK] + row, column]
        total += weight[..., None] * voxels
    # Without the barrier, XLA repeats the sampling for every layer.
    layers = jax.lax.optimization_barrier(jnp.moveaxis(total / 255, -1, 0))
    low, high = settings.window_hu
    offsets = places - stack.middle[scan][:, None, None, None]
    return Block(
        hu=low + (high - low) * layers[Layer.GREY],
        lung=layers[Layer.LUNG],
        lesion=layers[Layer.LESION],
        ground_glass=layers[Layer.GROUND_GLASS],
        consolidation=layers[Layer.CONSOLIDATION],
        effusion=layers[Layer.EFFUSION],
        left=layers[Layer.LEFT],
        outline_known=(1 - layers[Layer.OUTLINE_UNKNOWN]).clip(0),
        lesion_known=(1 - layers[Layer.LESION_UNKNOWN]).clip(0),
        effusion_known=stack.effusion_known[scan],
        place_mm=offsets * stack.spacing_mm[scan][:, None, None, None],
        reach_mm=stack.reach_mm[scan],
        clear_hu=stack.clear_hu[scan],
        severe=jnp.array(False),
        spacing_mm=spacing_mm,
    )
