"""A run's curves, for TensorBoard."""

from pathlib import Path

import jax
import numpy as np
from flax import nnx
from tensorboardX import SummaryWriter

from pandfog.xray.radiograph import network_image
from pandfog_model.data.examples import Examples, Radiographs, Scans
from pandfog_model.networks.outputs import Output
from pandfog_model.training.learner import Learner

VALIDATION_SLICES = 48

_logits = nnx.jit(lambda network, images: network(images))


class Curves:
    """Writes the training loss and a validation metric as TensorBoard events."""

    def __init__(
        self, folder: Path, step: int, held_out: Examples | None, *, enabled: bool
    ) -> None:
        """Open the log. TensorBoard drops any points after `step`, left by an interrupted run."""
        self._writer = SummaryWriter(
            str(folder), purge_step=step + 1, flush_secs=30, write_to_disk=enabled
        )
        self._held_out = held_out

    def add_loss(self, step: int, loss: float, *, pooled: bool) -> None:
        self._writer.add_scalar(f"loss/{'pooled' if pooled else 'site'}", loss, step)

    def add_validation(self, step: int, learner: Learner) -> None:
        """Log the accuracy or the lesion Dice on the validation data, if there is any."""
        if not self._held_out:
            return
        graph, state = nnx.split(learner.network())
        # Move the network to one device, because the other hosts take no part in validation.
        network = nnx.merge(graph, jax.device_put(jax.device_get(state)))
        if isinstance(self._held_out, Radiographs):
            self._writer.add_scalar("validation/accuracy", accuracy(network, self._held_out), step)
        elif (dice := _lesion_dice(network, self._held_out)) is not None:
            self._writer.add_scalar("validation/lesion_dice", dice, step)

    def close(self) -> None:
        self._writer.close()


def accuracy(network: nnx.Module, held_out: Radiographs) -> float:
    """Return the percentage of the radiographs that the network classifies correctly."""
    answers = [np.argmax(_logits(network, network_image(grey)[None])) for grey in held_out.images]
    return 100 * float(np.mean(answers == held_out.labels))


def _lesion_dice(network: nnx.Module, held_out: Scans) -> float | None:
    """Return the Dice, in percent, of a fixed sample of the slices that have lesions.

    It is measured on the network's grid, and is None if no slice has a lesion.
    """
    slices = [(scan, int(index)) for scan in held_out.scans for index in scan.lesion_slices]
    if not slices:
        return None
    slices = slices[:: max(1, len(slices) // VALIDATION_SLICES)]
    # Pad all slices to one size, so that the network is compiled only once.
    rows, columns = (max(scan.masks.shape[axis] for scan, _ in slices) for axis in (1, 2))
    shared = total = 0
    for scan, index in slices:
        labelled = scan.masks[index, :, :, Output.LESION] > 127
        height, width = labelled.shape
        image = np.pad(scan.image(index), ((0, rows - height), (0, columns - width), (0, 0)))
        found = np.asarray(_logits(network, image[None]))[0, :height, :width, Output.LESION] > 0
        shared += int((found & labelled).sum())
        total += int(found.sum() + labelled.sum())
    return 200 * shared / total
