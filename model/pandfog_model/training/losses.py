"""Losses on partial labels.

`scores` are a decoder's. `targets` and `known` are (batch, rows, columns, 3); where `known` is 0 there is no gradient.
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
    """Cross-entropy on each output, plus 1 - 2 sum(p t) / (sum(p) + sum(t)) over the batch on lung and lesion."""
    logits = served(scores)
    entropy = (optax.sigmoid_binary_cross_entropy(logits, targets) * known).sum(PIXELS)
    entropy /= known.sum(PIXELS) + SMOOTHING_PIXELS
    predicted = jax.nn.sigmoid(logits)
    dice = (
        _dice(predicted * targets, predicted + targets, known).at[Output.CONSOLIDATION.value].set(0)
    )
    return jnp.dot(entropy + dice, jnp.array(OUTPUT_WEIGHTS))


def dice_loss(scores: jax.Array, targets: jax.Array, known: jax.Array) -> jax.Array:
    """Paper 1's loss: 1 - 2 sum(p t) / (sum(p^2) + sum(t^2)) over the batch."""
    predicted = jax.nn.sigmoid(served(scores))
    return _dice(predicted * targets, predicted**2 + targets**2, known) @ jnp.array(OUTPUT_WEIGHTS)


def interaction_loss(scores: jax.Array, ancillary_scores: jax.Array, known: jax.Array) -> jax.Array:
    """Paper 1, equation 3: the Dice loss against the ancillary decoder's one-hot answer.

    An ancillary decoder has learnt only what its site labels, so it teaches only there.
    """
    return dice_loss(scores, (served(ancillary_scores) > 0).astype(scores.dtype), known)


def categorical_loss(scores: jax.Array, targets: jax.Array, known: jax.Array) -> jax.Array:
    """Paper 2's cross-entropy over four classes: -log of the summed probability of those that the labels allow."""
    may_be, may_not_be = (
        jnp.moveaxis(side | (known < 0.25), -1, 0) for side in (targets >= 0.5, targets < 0.5)
    )
    (lung, lesion, consolidation), (not_lung, not_lesion, ground_glass) = may_be, may_not_be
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
