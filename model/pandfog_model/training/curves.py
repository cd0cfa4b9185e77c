"""A run's curves, for TensorBoard."""

from collections.abc import Iterable
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from tensorboardX import SummaryWriter

from pandfog.inference.anatomy import Part, unfold
from pandfog.xray.radiograph import network_image
from pandfog_model.data.batches import AnatomyBatch, Batch
from pandfog_model.data.examples import AnyBatch, Examples, Radiographs, check_batches
from pandfog_model.lobes.batches import LobeBatch
from pandfog_model.networks.outputs import Output
from pandfog_model.recipe import AnyRecipe, ClassifierRecipe
from pandfog_model.training.learner import Learner

VALIDATION = {
    "lesions": ("lesion_dice", 128),
    "anatomy": ("lung_dice", 8),
    "lobes": ("right_upper_dice", 32),
}
"""For each task, the name of its curve and the number of examples behind it."""
_logits = nnx.jit(lambda network, *inputs: network(*inputs))


class Curves:
    """Writes the training loss and a validation metric as TensorBoard events."""

    def __init__(
        self,
        folder: Path,
        step: int,
        held_out: Examples | None,
        recipe: AnyRecipe,
        *,
        enabled: bool,
    ) -> None:
        """Open the log. TensorBoard drops any points after `step`, left by an interrupted run."""
        self._writer = SummaryWriter(
            str(folder), purge_step=step + 1, flush_secs=30, write_to_disk=enabled
        )
        self._held_out, self._batches = held_out, []
        if enabled and held_out and not isinstance(recipe, ClassifierRecipe):
            self._name, count = VALIDATION[recipe.network.task]
            self._batches = check_batches(held_out, recipe, count)

    def add_loss(self, step: int, loss: float, *, pooled: bool) -> None:
        self._writer.add_scalar(f"loss/{'pooled' if pooled else 'site'}", loss, step)

    def add_validation(self, step: int, learner: Learner) -> None:
        """Log the accuracy or the Dice on the validation data, if there is any."""
        if not self._held_out:
            return
        graph, state = nnx.split(learner.network())
        # Move the network to one device, because the other hosts take no part in validation.
        network = nnx.merge(graph, jax.device_put(jax.device_get(state)))
        if isinstance(self._held_out, Radiographs):
            self._writer.add_scalar("validation/accuracy", accuracy(network, self._held_out), step)
        elif (dice := _dice(network, self._batches)) is not None:
            self._writer.add_scalar(f"validation/{self._name}", dice, step)

    def close(self) -> None:
        self._writer.close()


def accuracy(network: nnx.Module, held_out: Radiographs) -> float:
    """Return the percentage of the radiographs that the network classifies correctly."""
    answers = [np.argmax(_logits(network, network_image(grey)[None])) for grey in held_out.images]
    return 100 * float(np.mean(answers == held_out.labels))


def _dice(network: nnx.Module, batches: Iterable[AnyBatch]) -> float | None:
    """Return the Dice that `VALIDATION` names, in percent.

    It is measured on the network's grid, and is None if nothing is labelled.
    """
    shared = found_total = labelled_total = 0
    for batch in batches:
        if isinstance(batch, AnatomyBatch):
            logits, channel = unfold(_logits(network, batch.images)[0]), int(Part.LUNG)
        elif isinstance(batch, LobeBatch):  # The horizontal fissure is the hardest.
            logits, channel = unfold(_logits(network, batch.images)), 0
        else:
            assert isinstance(batch, Batch)
            logits, channel = _logits(network, batch.images, batch.guide), int(Output.LESION)
        known = np.asarray(batch.known)[..., channel] > 0.5
        found = np.asarray(logits)[..., channel][known] > 0
        labelled = np.asarray(batch.targets)[..., channel][known] > 0.5
        shared += int((found & labelled).sum())
        found_total += int(found.sum())
        labelled_total += int(labelled.sum())
    return 200 * shared / (found_total + labelled_total) if labelled_total else None
