"""Random augmentations that imitate differences between patients and between scanners."""

from dataclasses import dataclass

import cv2
import numpy as np

from pandfog.image.arrays import Bytes, Floats
from pandfog.inference.preprocessing import Preprocessing

cv2.setNumThreads(0)  # Examples are already made in parallel threads.


@dataclass
class Crop:
    """A square training crop. All arrays are (rows, columns, channels), with values in 0..1."""

    image: Floats
    masks: Floats
    """The masks of lung, lesion, ground glass and consolidation, in that order."""
    lungs: Floats
    """The lung mask of each of the image's channels."""
    settings: Preprocessing
    emphasis: Floats | float = 1.0
    """How much each pixel counts in the lesion loss."""

    def level(self, hu: float) -> float:
        """Convert Hounsfield units to the image's 0..1 scale."""
        low, high = self.settings.window_hu
        return float(hu - low) / (high - low)

    def field(self, cells: int, rng: np.random.Generator) -> Floats:
        """Draw smooth noise of the crop's size, with `cells` bumps along each side."""
        return smooth_noise(len(self.image), cells, rng)


@dataclass(frozen=True)
class Warp:
    """A geometric transform, given as the source coordinates of each pixel of the crop."""

    x: Floats
    y: Floats

    def __call__(self, image: Floats, masks: Bytes, lungs: Bytes, settings: Preprocessing) -> Crop:
        shares = (
            cv2.remap(m, self.x, self.y, cv2.INTER_LINEAR).astype(np.float32) / 255
            for m in (masks, lungs)
        )
        warped = np.asarray(cv2.remap(image, self.x, self.y, cv2.INTER_CUBIC), np.float32)
        return Crop(warped, next(shares), next(shares), settings)


def warp(shape: tuple[int, ...], near: Floats, size: int, rng: np.random.Generator) -> Warp:
    """Draw a random rotation, scaling, mirroring and elastic deformation.

    Args:
        shape: The rows and columns of the source slice.
        near: A (column, row) in the slice that the crop should contain.
        size: The side of the crop, in pixels.
        rng: The source of randomness.
    """
    extent = np.array(shape[::-1])
    inset = np.minimum(0.42 * size, extent / 2)
    centre = np.clip(near + rng.uniform(-0.35, 0.35, 2) * size, inset, extent - inset)
    angle = rng.uniform(-np.pi, np.pi) if rng.random() < 0.06 else rng.normal(0, 0.18)
    scale = np.exp(rng.uniform(-0.25, 0.22) + rng.uniform(-0.1, 0.1, 2)) * (rng.choice((-1, 1)), 1)
    matrix = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * scale
    line, bend = np.arange(size, dtype=np.float32) - size / 2, rng.uniform(0, 5)
    x, y = (
        a * line + b * line[:, None] + middle + bend * smooth_noise(size, 5, rng)
        for (a, b), middle in zip(matrix.tolist(), centre.tolist(), strict=True)
    )
    return Warp(x, y)


def breathe(crop: Crop, rng: np.random.Generator) -> None:
    """Imitate a deeper or shallower breath, with the least air at the patient's back.

    A shallow breath makes the lung hazy, and the network must learn that this is not a lesion.
    """
    rows = np.linspace(-1, 1, len(crop.image), dtype=np.float32)[:, None]
    towards_back = rows + 0.25 * crop.field(4, rng)
    factor = np.exp(rng.uniform(-0.25, 0.55) + rng.uniform(0, 0.35) * towards_back)
    crop.image = squeezed(crop.image, factor, crop.level(-1000), crop.level(0))


def move(crop: Crop, rng: np.random.Generator) -> None:
    """Add motion ghosting, like the doubled vessels near a beating heart."""
    ghost = np.roll(crop.image, rng.integers(-3, 4, 2).tolist(), axis=(0, 1))
    share = np.clip(crop.field(4, rng) - 0.2, 0, 1) * rng.uniform(0.25, 0.5)
    crop.image += share[..., None] * (ghost - crop.image)


def rescan(crop: Crop, rng: np.random.Generator) -> Floats:
    """Return the image with another slice thickness, kernel, dose and calibration."""
    image, draw = crop.image, rng.random()
    if draw < 0.1:
        image = image[..., [1, 1, 1]]
    elif draw < 0.15:  # the end of a scan
        image = image[..., [1, 1, 2]]
    elif draw < 0.3:
        image = image + rng.uniform(0, 0.6) * (image[..., 1:2] - image)
    elif draw < 0.45:
        image = image + rng.uniform(0, 0.7) * (image.mean(axis=2, keepdims=True) - image)
    if rng.random() < 0.5:
        image = image[..., ::-1]
    image = np.ascontiguousarray(image, dtype=np.float32)
    if rng.random() < 0.6:
        image = image + rng.uniform(-0.9, 1.3) * (image - blur(image, rng.uniform(0.6, 1.2)))
    if rng.random() < 0.1:  # a thick coronal or sagittal reformat
        image = np.asarray(cv2.blur(image, ((1, 3), (3, 1))[rng.integers(2)]), np.float32)
    air, water = crop.level(-1000), crop.level(0)
    hu = (water - air) / 1000
    if rng.random() < 0.5:
        noise = blur(rng.standard_normal(image.shape, dtype=np.float32), rng.uniform(0.3, 0.9))
        image = image + noise * (rng.uniform(0, 50) * hu / float(noise.std()))
    image = water * (np.maximum(image, 0) / water) ** np.float32(np.exp(rng.normal(0, 0.08)))
    air_shift, water_shift = rng.normal(0, (20 * hu, 35 * hu)).tolist()
    image = image + air_shift + (water_shift - air_shift) * (image - air) / (water - air)
    ceiling = crop.level(rng.uniform(150, 400)) if rng.random() < 0.2 else 1.0
    return np.asarray(np.clip(image, 0, min(ceiling, 1.0)), np.float32)


def squeezed(image: Floats, factor: Floats, low: float, high: float) -> Floats:
    """Multiply the ratio of tissue to air by `factor`.

    `low` is the grey level of air and `high` that of tissue. Vessels hold no air, so they are
    unchanged.
    """
    tissue, more = np.clip((image - low) / (high - low), 0, 1), factor[..., None]
    return np.asarray(
        image + (more * tissue / (1 + (more - 1) * tissue) - tissue) * (high - low), np.float32
    )


def smooth_noise(size: int, cells: int, rng: np.random.Generator) -> Floats:
    """Draw a square of noise of about unit variance, with `cells` bumps along each side."""
    coarse = rng.standard_normal((cells, cells), dtype=np.float32)
    return np.asarray(cv2.resize(coarse, (size, size), interpolation=cv2.INTER_CUBIC), np.float32)


def blur(image: Floats, sigma: float) -> Floats:
    return np.asarray(cv2.GaussianBlur(image, (0, 0), sigma), np.float32)
