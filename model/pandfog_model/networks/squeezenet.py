"""SqueezeNet 1.1 (Iandola et al. 2016), as paper 3 uses it: (batch, side, side, 1) in -1..1, to a logit a class.

It pools 2 x 2 pixels, not an overlapping 3 x 3, whose gradient is several times slower on a CPU. The last layer comes
after the mean over pixels, and has no ReLU: one that dies there would silence a class for good.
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
"""Gives back what a ReLU takes from the signal: there is no normalisation to do so."""


class Fire(nnx.Module):
    def __init__(self, inputs: int, squeezed: int, *, rngs: nnx.Rngs):
        self.squeeze = Conv(inputs, squeezed, (1, 1), rngs=rngs)
        self.narrow = Conv(squeezed, 4 * squeezed, (1, 1), rngs=rngs)
        self.wide = Conv(squeezed, 4 * squeezed, (3, 3), padding=1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = GAIN**2 * nnx.relu(self.squeeze(x))
        return nnx.relu(jnp.concatenate([self.narrow(x), self.wide(x)], axis=-1))


class SqueezeNet(nnx.Module):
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
