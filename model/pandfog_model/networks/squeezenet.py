"""SqueezeNet 1.1 (Iandola et al. 2016), the chest X-ray classifier.

Its use follows Laxmi Lydia et al. 2021, doi:10.1007/s00500-021-06514-6, with two changes to the
network. It pools 2 x 2 pixels, because the gradient of overlapping 3 x 3 pooling is several times
slower on a CPU. Its last layer comes after global average pooling and has no ReLU, because a dead
unit there would suppress a class permanently.
"""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from pandfog.xray.classifier import CLASSES
from pandfog_model.networks.layers import Conv, Linear

STEM, FEATURES = 64, 512
STAGES = ((16, 16), (32, 32), (48, 48, 64, 64))
"""The squeeze widths of the fire modules after each pooling."""
GAIN = math.sqrt(2)
"""Restores the variance that a ReLU removes, since the network has no normalisation layers."""


class Fire(nnx.Module):
    """A fire module: a 1 x 1 squeeze, then parallel 1 x 1 and 3 x 3 expansions."""

    def __init__(self, inputs: int, squeezed: int, *, rngs: nnx.Rngs):
        self.squeeze = Conv(inputs, squeezed, (1, 1), rngs=rngs)
        self.narrow = Conv(squeezed, 4 * squeezed, (1, 1), rngs=rngs)
        self.wide = Conv(squeezed, 4 * squeezed, (3, 3), padding=1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = GAIN**2 * nnx.relu(self.squeeze(x))
        return nnx.relu(jnp.concatenate([self.narrow(x), self.wide(x)], axis=-1))


class SqueezeNet(nnx.Module):
    """Maps (batch, side, side, 1) images in -1..1 to one logit for each class."""

    def __init__(self, *, rngs: nnx.Rngs):
        self.stem = Conv(1, STEM, (3, 3), 2, padding=1, rngs=rngs)
        widths = [squeezed for stage in STAGES for squeezed in stage]
        inputs = [STEM, *(8 * squeezed for squeezed in widths[:-1])]
        self.fires = nnx.List([Fire(a, b, rngs=rngs) for a, b in zip(inputs, widths, strict=True)])
        self.classifier = Linear(FEATURES, len(CLASSES), rngs=rngs)

    def __call__(self, images: jax.Array, dropout: jax.Array | float = 1.0) -> jax.Array:
        """`dropout` is a factor for each feature of each image."""
        x, fires = self.stem(images), iter(self.fires)
        for index, stage in enumerate(STAGES):
            x = _pool(x) if index else nnx.relu(_pool(x))
            for _ in stage:
                x = next(fires)(x)
        return self.classifier(x.mean((1, 2)) * dropout)


def _pool(x: jax.Array) -> jax.Array:
    batch, rows, columns, channels = x.shape
    return x.reshape(batch, rows // 2, 2, columns // 2, 2, channels).max((2, 4))
