"""The objective that a training step minimises, for each kind of network.

Each returns the total objective, and the task loss of the served output alone.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.typing import DTypeLike

from pandfog.inference.anatomy import SIZE_VOTES, Part, Vote, unfold
from pandfog_model.data.batches import AnatomyBatch, Batch
from pandfog_model.lobes.batches import LobeBatch
from pandfog_model.networks.anatomy import AnatomyNetwork
from pandfog_model.networks.lobes import LobeNetwork
from pandfog_model.networks.multi_decoder import MultiDecoder
from pandfog_model.networks.outputs import Output
from pandfog_model.networks.squeezenet import SqueezeNet
from pandfog_model.training.losses import (
    categorical_loss,
    dice_and_entropy_loss,
    dice_loss,
    interaction_loss,
)
from pandfog_model.xray.batches import ClassBatch

UNGATED, JOINT, ANCILLARY, GLOBAL = "ungated", "joint", "ancillary", "global"
"""The goals that an update can have.

`UNGATED` is the loss of the exported path. `ANCILLARY` and `GLOBAL` are equations 4 and 5 of the
PANDFOG paper (docs/papers.md), and `JOINT` is both at once.
"""
OUTPUT_WEIGHTS = (0.7, 1.0, 0.15, 0.3)
"""The weight in the loss of each `Output`."""
PART_WEIGHTS, VOTE_WEIGHT, SIZE_WEIGHT = (1.0, 0.3, 0.3), 0.1, 10.0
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

    def __call__(
        self, network: MultiDecoder, batch: Batch, goal: str
    ) -> tuple[jax.Array, jax.Array]:
        features = network.encode(batch.images, batch.guide)
        channels = len(Output) if network.guide else Output.EFFUSION
        targets, known = batch.targets[..., :channels], batch.known[..., :channels]
        weights = jnp.array(OUTPUT_WEIGHTS[:channels])

        def loss_of(scores: jax.Array) -> jax.Array:
            if self.loss == "categorical":
                return categorical_loss(scores, targets, known)
            loss = dice_loss if self.loss == "dice" else dice_and_entropy_loss
            return loss(network.served(scores), targets, known) @ weights

        trained: list[nnx.Module] = [network.encoder]
        total = task_loss = jnp.zeros(())
        ancillary_scores, gates = (None, []) if goal == UNGATED else network.ancillary(features)
        if goal != ANCILLARY:
            scores = network.decoder(features, gates)[0].astype(jnp.float32)
            total = task_loss = loss_of(scores)
            trained.append(network.decoder)
        if ancillary_scores is not None and goal != ANCILLARY:
            sigma = self.interaction_weight
            both = network.served(scores), network.served(ancillary_scores)
            total = (1 - sigma) * task_loss + sigma * interaction_loss(*both, known) @ weights
        if ancillary_scores is not None and goal != GLOBAL:
            total += loss_of(ancillary_scores.astype(jnp.float32))
            trained.append(network.ancillary.decoder)
        return total + _l2(self.l2_weight, *trained), task_loss


@dataclass(frozen=True)
class AnatomyObjective:
    """The losses of the anatomy network's outlines and of its votes."""

    l2_weight: float

    def __call__(
        self, network: AnatomyNetwork, batch: AnatomyBatch, goal: str
    ) -> tuple[jax.Array, jax.Array]:
        folded, votes = (output.astype(jnp.float32) for output in network(batch.images))
        outlines = dice_and_entropy_loss(unfold(folded), batch.targets, batch.known)
        wanted, known = (a[:, None, None, None] for a in (batch.votes, batch.votes_known))
        errors = jnp.where(
            jnp.array([vote in SIZE_VOTES for vote in Vote]),
            SIZE_WEIGHT * optax.huber_loss(votes, wanted, delta=0.2),
            optax.sigmoid_binary_cross_entropy(votes, wanted),
        )
        # A vote counts by how much lung lies at its position, as it does in serving.
        cell = (batch.images.shape[1] // votes.shape[1],) * 3
        lung = nnx.avg_pool(batch.targets[..., Part.LUNG, None], cell, cell)
        lung /= lung.sum((1, 2, 3), keepdims=True) + 0.1
        voted = (errors * lung * known).sum() / len(votes)
        loss = outlines @ jnp.array(PART_WEIGHTS) + VOTE_WEIGHT * voted
        return loss + _l2(self.l2_weight, network), loss


@dataclass(frozen=True)
class LobeObjective:
    """The lobe network's loss, in which each fissure counts the same."""

    l2_weight: float

    def __call__(
        self, network: LobeNetwork, batch: LobeBatch, goal: str
    ) -> tuple[jax.Array, jax.Array]:
        images, targets, known = map(jnp.asarray, batch)
        logits = unfold(network(images).astype(jnp.float32))
        loss = dice_and_entropy_loss(logits, targets, known).mean()
        return loss + _l2(self.l2_weight, network), loss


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
