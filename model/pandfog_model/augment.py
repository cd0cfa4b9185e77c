"""Random changes that make a few patients stand for many bodies, scanners and diseases.

Images are (rows, columns, 3) in 0..1 of the window. Masks are (rows, columns, 4), as in `TrainingScan`.
"""

import cv2
import numpy as np

from pandfog.arrays import Bytes, Floats
from pandfog.preprocess import Preprocessing

cv2.setNumThreads(0)  # the cores belong to the training step


def crop(image: Floats, masks: Bytes, near: Floats, size: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """A square that holds the point `near`: turned, scaled, mirrored and bent, with masks in 0..1."""
    extent = np.array(image.shape[1::-1])
    inset = np.minimum(0.4 * size, extent / 2)
    centre = np.clip(near + rng.uniform(-0.35, 0.35, 2) * size, inset, extent - inset)
    angle = rng.uniform(-np.pi, np.pi) if rng.random() < 0.1 else rng.normal(0, 0.2)
    scale = np.exp(rng.uniform(-0.25, 0.25) + rng.uniform(-0.1, 0.1, 2)) * (rng.choice((-1, 1)), 1)
    matrix = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * scale
    line = np.arange(size, dtype=np.float32) - size / 2
    points = np.dstack(np.meshgrid(line, line)) @ matrix.T.astype(np.float32) + centre.astype(np.float32)
    points += rng.uniform(0, 4) * np.dstack([_field(size, 5, rng), _field(size, 5, rng)])
    x, y = np.ascontiguousarray(points.transpose(2, 0, 1), dtype=np.float32)
    warped = cv2.remap(image, x, y, cv2.INTER_CUBIC).astype(np.float32)
    return warped, cv2.remap(masks, x, y, cv2.INTER_LINEAR).astype(np.float32) / 255


def paint_opacity(image: Floats, masks: Floats, settings: Preprocessing, rng: np.random.Generator) -> None:
    """Fill part of the lung with haze or with fluid, in place. Faint haze and solid lobes are rare in the labels."""
    size = len(image)
    shape = _field(size, int(rng.integers(3, 10)), rng) + 0.25 * _field(size, 24, rng)
    dense = rng.random() < 0.3
    edge = shape - (rng.uniform(-0.6, 1.0) if dense else rng.uniform(0.5, 1.5))
    region = np.clip(0.5 + edge / rng.uniform(0.1, 0.5), 0, 1)
    lung = masks[..., 0]
    if dense:
        # Fluid reaches the pleura: a dark rim left by a tight mask would give the outline away.
        filled = region * _blur(cv2.dilate(lung, np.ones((5, 5), np.uint8)).astype(np.float32), 0.7)
        share = rng.uniform(0.8, 1.03) + rng.uniform(0, 0.12) * _field(size, 48, rng)
    else:
        filled = region * lung
        share = rng.uniform(0.17, 0.5) * (1 + 0.2 * _field(size, 20, rng) + 0.2 * _field(size, 70, rng))
    fluid = _level(rng.uniform(0, 60), settings) + rng.normal(0, 0.008, image.shape)
    image += (filled * np.clip(share, 0, 1))[..., None] * np.maximum(fluid - image, 0)
    painted = (region > 0.5) * lung
    if dense:
        masks[..., 2] *= 1 - painted
    kind = 3 if dense else 2
    masks[..., kind] = np.maximum(masks[..., kind], painted if dense else painted * (1 - masks[..., 1]))
    masks[..., 1] = np.maximum(masks[..., 1], painted)


def paint_decoy(image: Floats, masks: Floats, settings: Preprocessing, rng: np.random.Generator) -> None:
    """Add what is as dark as lung and is not, in place: bedding round the patient, or gas in the gut."""
    size = len(image)
    away = cv2.dilate((masks[..., 0] > 0).astype(np.uint8), np.ones((7, 7), np.uint8)) == 0
    smooth = _blur(np.ascontiguousarray(image[..., 1]), 1.5)
    if rng.random() < 0.35:
        cloud = np.clip(3 * (_field(size, int(rng.integers(3, 8)), rng) + rng.uniform(-0.3, 1)), 0, 1)
        folds = np.exp(-((_field(size, int(rng.integers(8, 30)), rng) / rng.uniform(0.08, 0.3)) ** 2))
        density = rng.uniform(0, 0.12) + rng.uniform(0, 0.2) * folds * (0.6 + 0.3 * _field(size, 30, rng))
        image += (cloud * density * _blur((away & (smooth < _level(-800, settings))).astype(np.float32), 1))[..., None]
    else:
        deep = cv2.erode((away & (smooth > _level(-200, settings))).astype(np.uint8), np.ones((7, 7), np.uint8))
        inside = np.argwhere(deep)
        row, column = inside[rng.integers(len(inside))] if len(inside) else (0, 0)
        y, x = np.ogrid[:size, :size]
        reach_y, reach_x = rng.uniform(8, 60, 2) / settings.pixel_mm
        stomach = (
            np.hypot((y - row) / reach_y, (x - column) / (reach_x + reach_y / 2)) + 0.15 * _field(size, 8, rng) < 1
        )
        bubbles = stomach | (_field(size, int(rng.integers(6, 16)), rng) > rng.uniform(1.2, 3))
        above_fluid = y < row + rng.uniform(0, 1.5) * reach_y
        gas = _blur((deep * bubbles * above_fluid).astype(np.float32), rng.uniform(0.6, 1.5))
        image += gas[..., None] * (_level(-990, settings) + rng.normal(0, 0.008, image.shape) - image)


def breathe(image: Floats, settings: Preprocessing, rng: np.random.Generator) -> Floats:
    """Less air in the same tissue, or more, and least at the back. A shallow breath is hazy, and is no lesion."""
    air, water = _level(-1000, settings), _level(0, settings)
    tissue = np.clip((image - air) / (water - air), 0, 1)
    towards_back = np.linspace(-1, 1, len(image))[:, None, None] + 0.25 * _field(len(image), 4, rng)[..., None]
    squeeze = np.exp(rng.uniform(-0.25, 0.55) + rng.uniform(0, 0.35) * towards_back)
    return np.asarray(image + (squeeze * tissue / (1 + (squeeze - 1) * tissue) - tissue) * (water - air), np.float32)


def rescan(image: Floats, settings: Preprocessing, rng: np.random.Generator) -> Floats:
    """The same anatomy with another slice thickness, kernel, dose and calibration."""
    luck = rng.random()
    if luck < 0.15:
        image = np.repeat(image[..., 1:2], 3, axis=2)
    elif luck < 0.35:
        image = image + rng.uniform(0, 0.6) * (image[..., 1:2] - image)
    elif luck < 0.5:
        image = image + rng.uniform(0, 0.7) * (image.mean(axis=2, keepdims=True) - image)
    if rng.random() < 0.5:
        image = image[..., ::-1]
    image = np.ascontiguousarray(image, dtype=np.float32)
    if rng.random() < 0.6:
        image = image + rng.uniform(-0.9, 1.3) * (image - _blur(image, rng.uniform(0.6, 1.2)))
    if rng.random() < 0.12:  # a thick coronal or sagittal reformat
        image = cv2.blur(image, ((1, 3), (3, 1))[rng.integers(2)]).astype(np.float32)
    hu = 1 / (settings.window_hu[1] - settings.window_hu[0])
    if rng.random() < 0.5:
        noise = _blur(rng.standard_normal(image.shape, dtype=np.float32), rng.uniform(0.3, 0.9))
        image = image + noise * (rng.uniform(0, 50) * hu / noise.std())
    air, water = _level(-1000, settings), _level(0, settings)
    image = water * (np.maximum(image, 0) / water) ** np.float32(np.exp(rng.normal(0, 0.08)))
    air_shift, water_shift = rng.normal(0, (20 * hu, 35 * hu))
    image = image + air_shift + (water_shift - air_shift) * (image - air) / (water - air)
    ceiling = _level(rng.uniform(150, 400), settings) if rng.random() < 0.2 else 1.0
    return np.asarray(np.clip(image, 0, min(ceiling, 1.0)), np.float32)


def _level(hu: float, settings: Preprocessing) -> float:
    low, high = settings.window_hu
    return (hu - low) / (high - low)


def _field(size: int, cells: int, rng: np.random.Generator) -> Floats:
    """Smooth noise of about unit spread, with `cells` bumps a side."""
    coarse = rng.standard_normal((cells, cells), dtype=np.float32)
    return cv2.resize(coarse, (size, size), interpolation=cv2.INTER_CUBIC).astype(np.float32)


def _blur(image: Floats, sigma: float) -> Floats:
    return cv2.GaussianBlur(image, (0, 0), sigma).astype(np.float32)
