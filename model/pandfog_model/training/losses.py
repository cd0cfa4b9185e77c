"""Segmentation losses for partly labelled data.

`scores` are a decoder's outputs. `targets` and `known` are (batch, rows, columns, 3). `known`
weights each target, and there is no gradient where it is 0. In the formulas, p is a predicted
probability, t is its target, and sums run over the whole batch. Each loss is a scalar.
"""

import jax
import jax.numpy as jnp
import optax

from pandfog_model.networks.multi_decoder import served
from pandfog_model.networks.outputs import Output

PIXELS = (0, 1, 2)
SMOOTHING_PIXELS = 100.0
OUTPUT_WEIGHTS = (0.7, 1.0, 0.15)


def dice_and_entropy_loss(scores: jax.Array, targets: jax.Array, known: jax.Array) -> jax.Array:
    """Return binary cross-entropy on each output, plus a Dice loss on lung and lesion.

    The Dice loss is `1 - 2 sum(p t) / (sum(p) + sum(t))`.
    """
    logits = served(scores)
    entropy = (optax.sigmoid_binary_cross_entropy(logits, targets) * known).sum(PIXELS)
    entropy /= known.sum(PIXELS) + SMOOTHING_PIXELS
    predicted = jax.nn.sigmoid(logits)
    dice = (
        _dice(predicted * targets, predicted + targets, known).at[Output.CONSOLIDATION.value].set(0)
    )
    return jnp.dot(entropy + dice, jnp.array(OUTPUT_WEIGHTS))


def dice_loss(scores: jax.Array, targets: jax.Array, known: jax.Array) -> jax.Array:
    """Return the Dice loss `1 - 2 sum(p t) / (sum(p^2) + sum(t^2))`.

    This is the loss of the PANDFOG paper (docs/papers.md).
    """
    predicted = jax.nn.sigmoid(served(scores))
    return _dice(predicted * targets, predicted**2 + targets**2, known) @ jnp.array(OUTPUT_WEIGHTS)


def interaction_loss(scores: jax.Array, ancillary_scores: jax.Array, known: jax.Array) -> jax.Array:
    """Return the Dice loss against the ancillary decoder's thresholded prediction.

    This is equation 3 of the PANDFOG paper (docs/papers.md). An ancillary decoder has learnt only
    what its site labels, so the loss applies only where the targets are known.
    """
    return dice_loss(scores, (served(ancillary_scores) > 0).astype(scores.dtype), known)


def categorical_loss(scores: jax.Array, targets: jax.Array, known: jax.Array) -> jax.Array:
    """Return the four-class cross-entropy `-log sum(p)`, over the classes that the labels allow.

    With complete labels, this is the loss of Singh et al. 2021, doi:10.1002/spe.3011.
    """
    unknown = known < 0.25
    lung, lesion, consolidation = jnp.moveaxis((targets >= 0.5) | unknown, -1, 0)
    not_lung, not_lesion, ground_glass = jnp.moveaxis((targets < 0.5) | unknown, -1, 0)
    allowed = jnp.stack(
        [not_lung & not_lesion, lung & not_lesion, lesion & ground_glass, lesion & consolidation],
        -1,
    )
    return jnp.mean(jax.nn.logsumexp(scores, -1) - jax.nn.logsumexp(scores, -1, where=allowed))


def _dice(overlap: jax.Array, total: jax.Array, known: jax.Array) -> jax.Array:
    return 1 - (2 * (overlap * known).sum(PIXELS) + SMOOTHING_PIXELS) / (
        (total * known).sum(PIXELS) + SMOOTHING_PIXELS
    )


LOSSES = {"dice+entropy": dice_and_entropy_loss, "dice": dice_loss, "categorical": categorical_loss}
