"""A small residual encoder and decoder, built from dense convolutions, which CPUs run fast."""

from collections.abc import Sequence
from itertools import pairwise

import jax
from flax import nnx

from pandfog_model.networks import layers
from pandfog_model.networks.layers import Conv, ConvNorm, Decoder, Encoder


class Stage(nnx.Module):
    """Halves the resolution, then applies a residual block.

    The first stage has no block, because one would be costly at its high resolution.
    """

    def __init__(self, inputs: int, width: int, *, first: bool, rngs: nnx.Rngs):
        self.down = ConvNorm(inputs, width, size=4 if first else 3, stride=2, rngs=rngs)
        self.block = nnx.List(
            [] if first else [ConvNorm(width, width, rngs=rngs) for _ in range(2)]
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu(self.down(x))
        if not self.block:
            return x
        inner, outer = self.block
        return nnx.relu(x + outer(nnx.relu(inner(x))))


class CompactEncoder(Encoder):
    """A residual encoder with one stage for each of `widths`."""

    def __init__(self, widths: Sequence[int], *, rngs: nnx.Rngs):
        self.widths = tuple(widths)
        steps = enumerate(pairwise((3, *widths)))
        self.stages = nnx.List([Stage(a, b, first=i == 0, rngs=rngs) for i, (a, b) in steps])

    def __call__(self, images: jax.Array) -> list[jax.Array]:
        features = [images]
        for stage in self.stages:
            features.append(stage(features[-1]))
        return features[1:]


class CompactDecoder(Decoder):
    """A decoder that adds its skip connections and stops at half resolution.

    Its head predicts 2 x 2 pixels at each position, which restores the full resolution.
    """

    def __init__(self, widths: Sequence[int], outputs: int, *, rngs: nnx.Rngs):
        steps = list(pairwise(reversed(widths)))
        self.widths = tuple(b for _, b in steps)
        self.narrow = nnx.List([ConvNorm(a, b, size=1, rngs=rngs) for a, b in steps])
        self.mix = nnx.List([ConvNorm(b, b, rngs=rngs) for _, b in steps])
        rare = nnx.initializers.constant(-2)
        self.head = Conv(widths[0], 4 * outputs, (3, 3), padding=1, bias_init=rare, rngs=rngs)

    def level(self, index: int, x: jax.Array, skip: jax.Array) -> jax.Array:
        return nnx.relu(self.mix[index](skip + layers.upsample(self.narrow[index](x))))

    def logits(self, x: jax.Array) -> jax.Array:
        return layers.depth_to_space(self.head(x))
