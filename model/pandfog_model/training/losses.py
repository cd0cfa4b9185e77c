"""Segmentation losses for partly labelled data.

`logits`, `targets` and `known` have one shape, with the batch first and the channels last. `known`
weights each target, and there is no gradient where it is 0. In the formulas, p is a predicted
probability, t is its target, and sums run over the whole batch.
"""

import jax
import jax.numpy as jnp
import optax

SMOOTHING_PIXELS = 100.0


def dice_and_entropy_loss(logits: jax.Array, targets: jax.Array, known: jax.Array) -> jax.Array:
    """Return each channel's cross-entropy, plus `1 - 2 sum(p t) / (sum(p) + sum(t))`."""
    entropy = _sum(optax.sigmoid_binary_cross_entropy(logits, targets) * known)
    entropy /= _sum(known) + SMOOTHING_PIXELS
    predicted = jax.nn.sigmoid(logits)
    return entropy + _dice(predicted * targets, predicted + targets, known)


def dice_loss(logits: jax.Array, targets: jax.Array, known: jax.Array) -> jax.Array:
    """Return each channel's Dice loss `1 - 2 sum(p t) / (sum(p^2) + sum(t^2))`.

    This is the loss of the PANDFOG paper (docs/papers.md).
    """
    predicted = jax.nn.sigmoid(logits)
    return _dice(predicted * targets, predicted**2 + targets**2, known)


def interaction_loss(logits: jax.Array, ancillary_logits: jax.Array, known: jax.Array) -> jax.Array:
    """Return each channel's Dice loss against the ancillary decoder's thresholded prediction.

    This is equation 3 of the PANDFOG paper (docs/papers.md). An ancillary decoder has learnt only
    what its site labels, so the loss applies only where the targets are known.
    """
    return dice_loss(logits, (ancillary_logits > 0).astype(logits.dtype), known)


def categorical_loss(scores: jax.Array, targets: jax.Array, known: jax.Array) -> jax.Array:
    """Return the four-class cross-entropy `-log sum(p)`, over the classes that the labels allow.

    `scores` are the four softmax logits, and the targets have three channels. With complete labels,
    this is the loss of Singh et al. 2021, doi:10.1002/spe.3011.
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
    smooth = SMOOTHING_PIXELS
    return 1 - (2 * _sum(overlap * known) + smooth) / (_sum(total * known) + smooth)


def _sum(values: jax.Array) -> jax.Array:
    return values.sum(tuple(range(values.ndim - 1)))
