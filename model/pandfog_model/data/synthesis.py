"""Synthetic lesions that the training data has too few of, and look-alikes that are not lesions.

Each public function changes a crop in place.
"""

import cv2
import numpy as np

from pandfog.image.arrays import Floats
from pandfog_model.data.augmentation import Crop, blur, squeezed

LUNG, LESION, GROUND_GLASS, CONSOLIDATION = range(4)
SMALLEST_LUNG_PIXELS = 600
THINNEST_LOBE_MM = 30
SPOT_EMPHASIS = 10
"""The loss weight of a spot, which is so small that missing it would otherwise cost nothing."""


def fade(crop: Crop, rng: np.random.Generator) -> None:
    """Make the real lesions fainter, or denser."""
    lesion = crop.masks[..., LESION]
    if lesion.any():
        inside = np.minimum(2 * blur(np.ascontiguousarray(lesion), 2), 1) * _inner(
            crop.masks[..., LUNG]
        )
        factor = np.exp(rng.uniform(-0.9, 0.5) * inside)
        crop.image = squeezed(crop.image, factor, _clear_level(crop), crop.level(0))
        crop.masks[..., GROUND_GLASS:] = 0


def transplant(crop: Crop, donor: Crop, rng: np.random.Generator) -> None:
    """Lay another patient's lesions over this lung, with their own texture and outline."""
    clear, water = _clear_level(donor), crop.level(0)
    lesion = np.ascontiguousarray(donor.masks[..., LESION])
    near = np.minimum(1.6 * blur(lesion, 1.5), 1)[..., None] * _inner(donor.lungs)
    share = np.clip((donor.image - clear) / (water - clear), 0, 1) * near * rng.uniform(0.55, 1)
    crop.image += share * np.minimum(2 * crop.lungs, 1) * np.maximum(water - crop.image, 0)
    _mark(crop, lesion * (_inner(donor.masks[..., LUNG]) > 0), None)


def haze(crop: Crop, rng: np.random.Generator) -> None:
    """Paint patches of faint ground glass."""
    shape = (
        crop.field(int(rng.integers(4, 14)), rng)
        + 0.25 * crop.field(28, rng)
        - rng.uniform(0.6, 1.6)
    )
    region = np.clip(0.5 + shape / rng.uniform(0.15, 0.6), 0, 1)
    share = rng.uniform(0.15, 0.45) * (1 + 0.2 * crop.field(24, rng) + 0.2 * crop.field(80, rng))
    crop.image += (
        (region * np.clip(share, 0, 1))[..., None]
        * crop.lungs
        * np.maximum(crop.level(30) - crop.image, 0)
    )
    _mark(crop, (region > 0.5).astype(np.float32), GROUND_GLASS)


def spots(crop: Crop, rng: np.random.Generator) -> None:
    """Paint round opacities of 5 to 10 mm, which the labels tend to omit.

    Unlike a vessel, each one ends within the neighbouring slices.
    """
    places = np.argwhere(_inner(crop.masks[..., LUNG]) > 0.9)
    if not len(places):
        return
    y, x = np.ogrid[: len(crop.image), : len(crop.image)]
    heights_mm = rng.uniform(3, 5.5) * np.array([-1, 0, 1])
    centres = rng.choice(places, min(8, 1 + len(places) // 900)) + rng.uniform(-0.5, 0.5, 2)
    for row, column in centres:
        radius_mm, share = 2.5 + 2.5 * rng.random() ** 2, rng.uniform(0.22, 1)
        across_mm = np.hypot(y - row, x - column)[..., None] * crop.settings.pixel_mm
        distance_mm = np.hypot(across_mm, heights_mm - rng.uniform(-0.8, 0.8) * radius_mm)
        ball = np.clip(0.5 + (radius_mm - distance_mm) / rng.uniform(1, 2), 0, 1).astype(np.float32)
        crop.image += share * ball * crop.lungs * np.maximum(crop.level(20) - crop.image, 0)
        crop.emphasis = np.maximum(
            crop.emphasis, SPOT_EMPHASIS * ball[..., 1] ** 2 * crop.masks[..., LUNG]
        )
        _mark(crop, ball[..., 1], GROUND_GLASS if share < 0.8 else CONSOLIDATION)


def consolidate(crop: Crop, rng: np.random.Generator) -> None:
    """Fill a patch, a lobe or a whole lung with fluid, up to the pleura in each channel."""
    count, pieces, statistics, centres = cv2.connectedComponentsWithStats(
        cv2.erode((crop.masks[..., LUNG] > 0.5).astype(np.uint8), np.ones((3, 3), np.uint8))
    )
    sizes = statistics[1:, cv2.CC_STAT_AREA]
    if count < 2 or sizes.max() < SMALLEST_LUNG_PIXELS:
        return
    chosen = 1 + rng.choice(len(sizes), p=sizes / sizes.sum())
    to_this, to_others = (
        cv2.distanceTransform((~piece).astype(np.uint8), cv2.DIST_L2, 3)
        for piece in (
            pieces == chosen,
            (pieces != chosen) & np.isin(pieces, 1 + np.flatnonzero(sizes > 300)),
        )
    )
    region = ((to_this < to_others) & (to_this < 25))[..., None] * _extent(
        crop, centres[chosen], rng
    )
    # An airless region that is small, or lies only along the mediastinum, is far more often the
    # edge of the liver or the aorta. Such a region is always left with some air.
    airless = (region[..., 1] * crop.masks[..., LUNG] > 0.5).astype(np.uint8)
    unambiguous = (
        cv2.distanceTransform(airless, cv2.DIST_L2, 3).max() * crop.settings.pixel_mm
        > THINNEST_LOBE_MM / 2
    )
    unambiguous = unambiguous and bool(
        (airless & (_depth_in_chest_mm(crop) < 8)).sum() > 0.08 * airless.sum()
    )
    # A tight mask leaves a dark rim at the pleura, which real fluid does not. The network must do
    # without it.
    rim = cv2.dilate(crop.lungs, np.ones((7, 7), np.uint8)) * np.clip(
        (crop.level(-90) - crop.image) * 12, 0, 1
    )
    filled = region * np.maximum(crop.lungs, rim * (rng.random() < 0.65))
    fluid = _tissue(crop, rng.uniform(-30, 70), rng)
    if rng.random() < 0.4 or not unambiguous:  # air bronchograms
        airways = np.exp(-((crop.field(int(rng.integers(10, 24)), rng) / 0.1) ** 2)) * np.clip(
            crop.field(14, rng) - 0.5, 0, 1
        )
        fluid -= (airways * rng.uniform(0.2, 0.7))[..., None]
    if rng.random() < 0.3 or not unambiguous:  # not quite airless
        filled *= np.clip(
            rng.uniform(0.78, 0.95) + rng.uniform(0, 0.1) * crop.field(50, rng), 0, 1
        )[..., None]
    crop.image += filled * (fluid - crop.image)
    _mark(crop, region[..., 1], CONSOLIDATION)


def _extent(crop: Crop, centre: Floats, rng: np.random.Generator) -> Floats:
    """Choose the part of a lung to fill in each channel: all, one side of a fissure, or patches."""
    draw, size = rng.random(), len(crop.image)
    if draw < 0.4:
        depth = np.full((size, size), 99, np.float32)
    elif draw < 0.85:
        y, x = np.ogrid[:size, :size]
        angle = (
            rng.normal(np.pi / 2, 0.5)
            + np.pi * (rng.random() < 0.35)
            + rng.uniform(-2, 2) * (rng.random() < 0.3)
        )
        depth = (
            (x - centre[0]) * np.cos(angle) + (y - centre[1]) * np.sin(angle) + rng.uniform(-30, 35)
        )
        depth = depth.astype(np.float32) + rng.uniform(0, 10) * crop.field(5, rng)
    else:
        depth = 12 * (
            crop.field(int(rng.integers(4, 9)), rng)
            + 0.2 * crop.field(24, rng)
            - rng.uniform(-0.3, 0.8)
        )
    slant = rng.normal(0, 3) * np.array([-1, 0, 1], np.float32)
    region = np.clip(0.5 + (depth[..., None] + slant) / rng.uniform(1, 4), 0, 1)
    if rng.random() < 0.12:  # the lobe ends between the slices
        region[..., : rng.choice((1, 1, 2))] = 0
    return np.asarray(region, np.float32)


def bulge(crop: Crop, rng: np.random.Generator) -> None:
    """Paint a wide aorta, its arch or a large heart, which is not a lesion.

    It is round, uniform tissue that pushes into the lung from the mediastinum.
    """
    lung = (crop.masks[..., LUNG] > 0.5).astype(np.uint8)
    beside = cv2.dilate(lung, np.ones((3, 3), np.uint8)) > lung
    places = np.argwhere(beside & (_depth_in_chest_mm(crop) > 22))
    if not len(places):
        return
    row, column = places[rng.integers(len(places))] + rng.normal(0, 3, 2)
    y, x = np.ogrid[: len(lung), : len(lung)]
    angle, width = rng.normal(0, 0.5), rng.uniform(12, 27) / crop.settings.pixel_mm
    length = width * (1 if rng.random() < 0.45 else rng.uniform(1.2, 2.8))
    along, across = (
        (y - row) * a + (x - column) * b
        for a, b in ((np.cos(angle), np.sin(angle)), (-np.sin(angle), np.cos(angle)))
    )
    outside = (np.hypot(along / length, across / width) - 1) * width
    inside = np.clip(
        0.5 - (outside[..., None] + rng.normal(0, 1) * np.array([-1, 0, 1])) / rng.uniform(1, 2),
        0,
        1,
    ).astype(np.float32)
    inside *= ((_depth_in_chest_mm(crop) > 3)[..., None] & (crop.image < crop.level(200))).astype(
        np.float32
    )
    blood = _tissue(
        crop, rng.uniform(15, 60) if rng.random() < 0.85 else rng.uniform(100, 350), rng
    )
    crop.image += inside * (blood - crop.image)
    crop.masks *= 1 - inside[..., 1:2]
    crop.lungs *= 1 - inside


def fissure(crop: Crop, rng: np.random.Generator) -> None:
    """Paint a fissure that lies almost parallel to the slice, which is not a lesion.

    It looks hazy, but has moved or vanished in slices a few millimetres away.
    """
    height_mm = rng.uniform(2, 6) * crop.field(int(rng.integers(3, 6)), rng) + rng.normal(0, 2)
    offset_mm = height_mm[..., None] - np.array([-4, 0, 4], np.float32)
    share = rng.uniform(0.04, 0.16) * np.exp(-((offset_mm / rng.uniform(0.7, 1.6)) ** 2))
    share *= np.clip(2 * crop.field(3, rng), 0, 1)[..., None]
    crop.image += share * crop.lungs * np.maximum(crop.level(0) - crop.image, 0)


def decoy(crop: Crop, rng: np.random.Generator) -> None:
    """Paint something outside the lungs that is as dark as lung: bedding, or gas in the gut."""
    image, size = crop.image, len(crop.image)
    away = (
        cv2.dilate((crop.masks[..., LUNG] > 0.1).astype(np.uint8), np.ones((7, 7), np.uint8)) == 0
    )
    smooth = blur(np.ascontiguousarray(image[..., 1]), 1.5)
    if rng.random() < 0.35:
        cloud = np.clip(3 * (crop.field(int(rng.integers(3, 8)), rng) + rng.uniform(-0.3, 1)), 0, 1)
        folds = np.exp(-((crop.field(int(rng.integers(8, 30)), rng) / rng.uniform(0.08, 0.3)) ** 2))
        density = rng.uniform(0, 0.12) + rng.uniform(0, 0.2) * folds * (
            0.6 + 0.3 * crop.field(30, rng)
        )
        image += (
            cloud * density * blur((away & (smooth < crop.level(-800))).astype(np.float32), 1)
        )[..., None]
    else:
        deep = cv2.erode(
            (away & (smooth > crop.level(-200))).astype(np.uint8), np.ones((7, 7), np.uint8)
        )
        inside = np.argwhere(deep)
        row, column = inside[rng.integers(len(inside))] if len(inside) else (0, 0)
        y, x = np.ogrid[:size, :size]
        reach_y, reach_x = rng.uniform(8, 60, 2) / crop.settings.pixel_mm
        stomach = (
            np.hypot((y - row) / reach_y, (x - column) / (reach_x + reach_y / 2))
            + 0.15 * crop.field(8, rng)
            < 1
        )
        bubbles = stomach | (crop.field(int(rng.integers(6, 16)), rng) > rng.uniform(1.2, 3))
        above_fluid = y < row + rng.uniform(0, 1.5) * reach_y
        gas = blur((deep * bubbles * above_fluid).astype(np.float32), rng.uniform(0.6, 1.5))
        image += gas[..., None] * (
            crop.level(-990) + 0.008 * rng.standard_normal(image.shape, dtype=np.float32) - image
        )


def _mark(crop: Crop, region: Floats, kind: int | None) -> None:
    """Label the lung within `region` as lesion. `kind` is a mask channel, or None if unknown."""
    masks, painted = crop.masks, region * crop.masks[..., LUNG]
    fresh = painted if kind == CONSOLIDATION else painted * (1 - masks[..., LESION])
    masks[..., GROUND_GLASS:] *= 1 - painted[..., None]
    if kind:
        masks[..., kind] += fresh
    masks[..., LESION] = np.maximum(masks[..., LESION], painted)


def _tissue(crop: Crop, hu: float, rng: np.random.Generator) -> Floats:
    """Return an image of grainy soft tissue with a mean of `hu`."""
    grain = blur(rng.standard_normal(crop.image.shape, dtype=np.float32), rng.uniform(0.3, 1))
    return crop.level(hu) + grain * (rng.uniform(0, 0.018) / float(grain.std()))


def _depth_in_chest_mm(crop: Crop) -> Floats:
    """Return how far each pixel lies inside the convex hull of the lungs."""
    hull = np.zeros(crop.masks.shape[:2], np.uint8)
    points = cv2.findNonZero((crop.masks[..., LUNG] > 0.5).astype(np.uint8))
    if points is not None:
        cv2.fillConvexPoly(hull, cv2.convexHull(points), 1)
    return np.asarray(
        cv2.distanceTransform(hull, cv2.DIST_L2, 3) * crop.settings.pixel_mm, np.float32
    )


def _inner(lung: Floats) -> Floats:
    """Return the lung mask without the edge pixels, which are partly chest wall."""
    return np.asarray(cv2.erode(np.ascontiguousarray(lung), np.ones((3, 3), np.uint8)), np.float32)


def _clear_level(crop: Crop) -> float:
    """Estimate the grey level of the crop's healthy lung."""
    clear = crop.image[::3, ::3, 1][
        (crop.masks[::3, ::3, LUNG] > 0.9) & (crop.masks[::3, ::3, LESION] < 0.1)
    ]
    return min(float(np.median(clear)), crop.level(-650)) if len(clear) > 20 else crop.level(-820)
