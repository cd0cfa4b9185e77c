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
    images: Floats
    targets: Floats
    """One-hot."""
    log_priors: Floats
    """Of the classes here. The loss adds them to the logits, so no layer learns how common a class is at one site."""
    dropout: Floats


class RadiographSampler:
    """An example depends on the seed, the step and its place alone."""

    def __init__(self, images: Bytes, labels: Indices, config: ClassifierTraining) -> None:
        self._images, self._labels, self._config = images, labels, config
        self._log_priors = np.log(np.bincount(labels, minlength=len(CLASSES)) + 1, dtype=np.float32)

    def draw(self, step: int, places: range | None = None) -> dict[str | None, ClassBatch]:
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
    """Turned, moved, enlarged and differently exposed. Never mirrored: the heart lies on the left."""
    angle, zoom, gamma, *shift = strength * rng.uniform(-1, 1, 5)
    side = len(grey)
    matrix = cv2.getRotationMatrix2D((side / 2, side / 2), 10 * angle, np.exp(0.12 * zoom))
    matrix = matrix + np.outer(shift, (0, 0, 0.06 * side))
    moved = cv2.warpAffine(grey, matrix, (side, side), borderMode=cv2.BORDER_REPLICATE)
    return np.asarray(
        255 * (moved / np.float32(255)) ** np.float32(np.exp(0.3 * gamma)), np.float32
    )
