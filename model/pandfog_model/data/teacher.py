"""A teacher model's soft labels for distillation. Its grid may differ from the student's."""

import cv2
import numpy as np

from pandfog.analysis.cleanup import clean
from pandfog.errors import TrainingError
from pandfog.image.arrays import Bytes
from pandfog.image.volume import Volume
from pandfog.inference.bundle import Bundle
from pandfog.inference.channels import STANDARD_CHANNELS, decide
from pandfog.inference.preprocessing import network_input
from pandfog.inference.runtime import run_network
from pandfog.pipeline import prepare
from pandfog.process.cores import thread_pool


class TeacherPrediction:
    """A teacher's probabilities for one scan, scaled to 0..255.

    Lung and lesion probabilities are set to zero away from the regions that the clean-up keeps.
    """

    def __init__(self, volume: Volume, teacher: Bundle) -> None:
        if teacher.manifest.channels[: len(STANDARD_CHANNELS)] != STANDARD_CHANNELS:
            raise TrainingError("The teacher's channels are not the standard ones", "Give another.")
        settings = teacher.manifest.preprocessing
        prepared = prepare(volume, settings, every_slice=True)
        self._grid, self._shape = prepared.grid, volume.geometry.axial_shape
        images = (
            (slab.slices, index, slab.context)
            for slab in prepared.slabs()
            for index in range(len(slab))
        )

        def predict(image: tuple[Bytes, int, int]) -> tuple[Bytes, Bytes]:
            logits = run_network(network_input(*image), teacher)[: len(STANDARD_CHANNELS)]
            scaled = np.rint(127.5 * (1 + np.tanh(logits / 2))).astype(np.uint8)  # 255 * sigmoid
            return decide(logits), scaled.transpose(1, 2, 0)

        with thread_pool() as pool:
            labels, self._probabilities = map(
                np.stack, zip(*pool.map(predict, images), strict=True)
            )
        clean(labels, prepared.images, self._grid, settings)
        for probabilities, kept in zip(self._probabilities, labels, strict=True):
            probabilities[cv2.dilate(kept, np.ones((5, 5), np.uint8)) == 0, :2] = 0

    def axial(self, index: int) -> Bytes:
        """Return the (rows, columns, 3) probabilities of one axial slice of the volume."""
        left, top, right, bottom = self._grid.box
        plane = np.zeros((*self._shape[1:], 3), np.uint8)
        plane[top:bottom, left:right] = cv2.resize(
            self._probabilities[index // self._grid.group], (right - left, bottom - top)
        )
        return plane
