"""The objective that a training step minimises, for each kind of network.

Each returns the total objective, and the task loss of the served output alone.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.typing import DTypeLike

from pandfog_model.data.sampler import Batch
from pandfog_model.networks.multi_decoder import MultiDecoder
from pandfog_model.networks.squeezenet import SqueezeNet
from pandfog_model.training.losses import LOSSES, interaction_loss
from pandfog_model.xray.batches import ClassBatch

UNGATED, JOINT, ANCILLARY, GLOBAL = "ungated", "joint", "ancillary", "global"
"""The goals that an update can have.

`UNGATED` is the loss of the exported path. `ANCILLARY` and `GLOBAL` are equations 4 and 5 of the
PANDFOG paper (docs/papers.md), and `JOINT` is both at once.
"""
LABEL_SMOOTHING = 0.01
"""The label smoothing of the classifier's loss.

With one-hot targets, logits grow without bound on examples that the shared layers separate. The
loss and its gradient then round to zero, and a site's own last layer can't be fitted.
"""


@dataclass(frozen=True)
class SegmentationObjective:
    """The supervised, knowledge-interaction and L2 losses of a multi-decoder network.

    With `interaction_weight` as sigma, the gated global decoder's loss is `(1 - sigma) * supervised
    + sigma * interaction`.
    """

    loss: str
    interaction_weight: float
    l2_weight: float
    dtype: DTypeLike

    def __call__(
        self, network: MultiDecoder, batch: Batch, goal: str
    ) -> tuple[jax.Array, jax.Array]:
        images, targets, known = map(jnp.asarray, batch)
        features = network.encode(images.astype(self.dtype))

        def loss_of(scores: jax.Array) -> jax.Array:
            return LOSSES[self.loss](scores.astype(jnp.float32), targets, known)

        trained: list[nnx.Module] = [network.encoder]
        total = task_loss = jnp.zeros(())
        ancillary_scores, gates = (None, []) if goal == UNGATED else network.ancillary(features)
        if goal != ANCILLARY:
            scores = network.decoder(features, gates)[0].astype(jnp.float32)
            total = task_loss = loss_of(scores)
            trained.append(network.decoder)
        if ancillary_scores is not None and goal != ANCILLARY:
            sigma = self.interaction_weight
            interaction = interaction_loss(scores, ancillary_scores, known)
            total = (1 - sigma) * task_loss + sigma * interaction
        if ancillary_scores is not None and goal != GLOBAL:
            total += loss_of(ancillary_scores)
            trained.append(network.ancillary.decoder)
        return total + _l2(self.l2_weight, *trained), task_loss


@dataclass(frozen=True)
class ClassificationObjective:
    """Cross-entropy with logit adjustment (Menon et al. 2021) and label smoothing."""

    l2_weight: float
    dtype: DTypeLike

    def __call__(
        self, network: SqueezeNet, batch: ClassBatch, goal: str
    ) -> tuple[jax.Array, jax.Array]:
        images, targets, log_priors, dropout = map(jnp.asarray, batch)
        logits = network(images.astype(self.dtype), dropout).astype(jnp.float32)
        loss = optax.softmax_cross_entropy(
            logits + log_priors, optax.smooth_labels(targets, LABEL_SMOOTHING)
        ).mean()
        return loss + _l2(self.l2_weight, network), loss


def _l2(weight: float, *modules: nnx.Module) -> jax.Array | float:
    """Return `weight` times the sum of squares of the modules' kernels."""
    kernels = [nnx.state(module, nnx.PathContains("kernel")) for module in modules]
    return weight * optax.tree.norm(kernels, squared=True) if weight else 0.0
