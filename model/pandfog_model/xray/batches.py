"""The random batches that training draws from its radiographs."""

from typing import NamedTuple

import cv2
import numpy as np

from pandfog.image.arrays import Bytes, Floats, Indices
from pandfog.xray.classifier import CLASSES
from pandfog.xray.radiograph import network_image
from pandfog_model.networks.squeezenet import FEATURES
from pandfog_model.recipe import ClassifierTraining


class ClassBatch(NamedTuple):
    """X-ray training examples. `dropout` holds a factor for each feature of each image."""

    images: Floats
    targets: Floats
    """The one-hot labels."""
    log_priors: Floats
    """The logarithm of each class's frequency at this site.

    The loss adds these to the logits, so that no layer learns how common a class is at one site.
    """
    dropout: Floats


class RadiographSampler:
    """Draws augmented radiographs, reproducibly.

    An example depends only on the seed, the step and its position in the batch.
    """

    def __init__(self, images: Bytes, labels: Indices, config: ClassifierTraining) -> None:
        self._images, self._labels, self._config = images, labels, config
        self._log_priors = np.log(np.bincount(labels, minlength=len(CLASSES)) + 1, dtype=np.float32)

    def draw(self, step: int, places: range | None = None) -> dict[str | None, ClassBatch]:
        """Return a step's batch under the key None. `places` selects positions within it."""
        seeds = np.random.default_rng([self._config.seed, step]).spawn(self._config.batch)
        examples = (self._example(seeds[place]) for place in places or range(self._config.batch))
        return {None: ClassBatch(*map(np.stack, zip(*examples, strict=True)))}

    def _example(self, rng: np.random.Generator) -> ClassBatch:
        index, dropout = rng.integers(len(self._labels)), self._config.dropout
        image = network_image(_jittered(self._images[index], self._config.jitter, rng))
        kept = (rng.random(FEATURES) >= dropout) / np.float32(1 - dropout)
        return ClassBatch(
            image,
            np.eye(len(CLASSES), dtype=np.float32)[self._labels[index]],
            self._log_priors,
            kept,
        )


def _jittered(grey: Bytes, strength: float, rng: np.random.Generator) -> Floats:
    """Randomly rotate, shift, zoom and gamma-correct an image.

    It is never mirrored, because the heart lies on the left.
    """
    angle, zoom, gamma, *shift = strength * rng.uniform(-1, 1, 5)
    side = len(grey)
    matrix = cv2.getRotationMatrix2D((side / 2, side / 2), 10 * angle, np.exp(0.12 * zoom))
    matrix = matrix + np.outer(shift, (0, 0, 0.06 * side))
    moved = cv2.warpAffine(grey, matrix, (side, side), borderMode=cv2.BORDER_REPLICATE)
    return np.asarray(
        255 * (moved / np.float32(255)) ** np.float32(np.exp(0.3 * gamma)), np.float32
    )
