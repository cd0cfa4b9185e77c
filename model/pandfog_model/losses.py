"""Losses on partial labels. All arrays are (batch, rows, columns, 3); where `known` is 0 there is no gradient."""

import jax
import jax.numpy as jnp
import optax

from pandfog.labels import Output

PIXELS = (0, 1, 2)
SMOOTHING_PIXELS = 100.0
OUTPUT_WEIGHTS = (0.7, 1.0, 0.15)


def segmentation_loss(logits: jax.Array, targets: jax.Array, known: jax.Array) -> jax.Array:
    """Cross-entropy on each output, plus 1 - 2 sum(p t) / (sum(p) + sum(t)) over the batch on lung and lesion."""
    entropy = (optax.sigmoid_binary_cross_entropy(logits, targets) * known).sum(PIXELS)
    entropy /= known.sum(PIXELS) + SMOOTHING_PIXELS
    predicted = jax.nn.sigmoid(logits)
    dice = _dice_loss(predicted * targets, predicted + targets, known).at[Output.CONSOLIDATION.value].set(0)
    return jnp.dot(entropy + dice, jnp.array(OUTPUT_WEIGHTS))


def interaction_loss(logits: jax.Array, ancillary_logits: jax.Array, known: jax.Array) -> jax.Array:
    """Paper 1, equation 3: 1 - 2 sum(m p) / (sum(m^2) + sum(p^2)).

    m is the global decoder's probability and p the ancillary decoder's one-hot answer. An ancillary decoder has
    learnt only what its site labels, so it teaches only there.
    """
    predicted, taught = jax.nn.sigmoid(logits), (ancillary_logits > 0).astype(logits.dtype)
    return _dice_loss(predicted * taught, predicted**2 + taught, known) @ jnp.array(OUTPUT_WEIGHTS)


def _dice_loss(overlap: jax.Array, total: jax.Array, known: jax.Array) -> jax.Array:
    return 1 - (2 * (overlap * known).sum(PIXELS) + SMOOTHING_PIXELS) / ((total * known).sum(PIXELS) + SMOOTHING_PIXELS)
