"""A teacher model's soft labels for distillation. Its grid may differ from the student's."""

import cv2
import numpy as np

from pandfog.analysis.cleanup import to_segmentation
from pandfog.errors import TrainingError
from pandfog.image.arrays import Floats
from pandfog.image.segmentation import look_up
from pandfog.image.segments import LUNGS
from pandfog.image.volume import Volume
from pandfog.inference.anatomy import sigmoid
from pandfog.inference.bundle import Bundle
from pandfog.inference.channels import STANDARD_CHANNELS, decide
from pandfog.inference.runtime import slab_logits
from pandfog.pipeline import prepare

CHANNELS = len(STANDARD_CHANNELS)


class TeacherPrediction:
    """A teacher's probabilities of lung, lesion and consolidation for one scan.

    The first two are set to zero away from the lungs that the clean-up keeps.
    """

    def __init__(self, volume: Volume, teacher: Bundle) -> None:
        manifest = teacher.manifest
        if manifest.channels[:CHANNELS] != STANDARD_CHANNELS:
            raise TrainingError("The teacher's channels are not the standard ones", "Give another.")
        prepared = prepare(volume, teacher, every_slice=True)
        self._grid, self._shape = prepared.grid, volume.geometry.axial_shape
        labels = np.empty(self._grid.shape, np.uint8)
        self._probabilities = np.empty((*labels.shape, CHANNELS), np.uint8)
        slices = (logits for slab in prepared.slabs() for logits in slab_logits(slab, teacher))
        for index, logits in enumerate(slices):
            labels[index] = decide(logits, manifest.channels, manifest.segments)
            self._probabilities[index] = np.rint(255 * sigmoid(logits[:CHANNELS])).transpose(
                1, 2, 0
            )
        cleaned, _ = to_segmentation(
            labels, prepared.images, self._grid, volume.geometry, manifest, prepared.anatomy
        )
        for probabilities, plane in zip(self._probabilities, cleaned.labels, strict=True):
            near = cv2.dilate(look_up(cleaned.values[LUNGS], plane), np.ones((5, 5), np.uint8))
            probabilities[near == 0, :2] = 0

    def axial(self, index: int) -> Floats:
        """Return the (3, rows, columns) probabilities of one axial slice of the volume."""
        left, top, right, bottom = self._grid.box
        plane = np.zeros((*self._shape[1:], CHANNELS), np.uint8)
        plane[top:bottom, left:right] = cv2.resize(
            self._probabilities[index // self._grid.group], (right - left, bottom - top)
        )
        return np.multiply(plane.transpose(2, 0, 1), 1 / 255, dtype=np.float32)
