"""A small residual encoder and decoder, built from dense convolutions, which CPUs run fast."""

from collections.abc import Sequence
from itertools import pairwise

import jax
import jax.numpy as jnp
from flax import nnx

from pandfog_model.networks import layers
from pandfog_model.networks.layers import Conv, ConvNorm, Decoder, Encoder

SOFT_TISSUE = (0.66, 0.8)
"""About -85 to 115 HU, as shares of the usual window of -1024 to 400 HU."""


class Stage(nnx.Module):
    """Halves the resolution, then applies a residual block.

    The first stage has no block, because one would be costly at its high resolution.
    """

    def __init__(self, inputs: int, width: int, *, first: bool, axes: int, rngs: nnx.Rngs):
        self.down = ConvNorm(inputs, width, size=4 if first else 3, stride=2, axes=axes, rngs=rngs)
        self.block = nnx.List(
            [] if first else [ConvNorm(width, width, axes=axes, rngs=rngs) for _ in range(2)]
        )

    def __call__(self, x: jax.Array, added: jax.Array | None = None) -> jax.Array:
        x = self.down(x)
        x = nnx.relu(x if added is None else x + added)
        if not self.block:
            return x
        inner, outer = self.block
        return nnx.relu(x + outer(nnx.relu(inner(x))))


class CompactEncoder(Encoder):
    """A residual encoder with one stage for each of `widths`, in 2D or 3D."""

    def __init__(self, widths: Sequence[int], *, inputs: int = 3, axes: int = 2, rngs: nnx.Rngs):
        self.widths = tuple(widths)
        steps = enumerate(pairwise((inputs, *widths)))
        self.stages = nnx.List(
            [Stage(a, b, first=i == 0, axes=axes, rngs=rngs) for i, (a, b) in steps]
        )

    def __call__(self, images: jax.Array, added: jax.Array | None = None) -> list[jax.Array]:
        """Encode the images. `added` joins the features at quarter resolution."""
        features = [images]
        for index, stage in enumerate(self.stages):
            features.append(stage(features[-1], added if index == 1 else None))
        return features[1:]


class CompactDecoder(Decoder):
    """A decoder that adds its skip connections and stops at half resolution.

    Its head predicts 2 x 2 pixels at each position, which restores the full resolution. In 3D it
    predicts 2 x 2 x 2 voxels, and leaves them folded into the channels.
    """

    def __init__(self, widths: Sequence[int], outputs: int, *, axes: int = 2, rngs: nnx.Rngs):
        steps = list(pairwise(reversed(widths)))
        self.widths = tuple(b for _, b in steps)
        self.narrow = nnx.List([ConvNorm(a, b, size=1, axes=axes, rngs=rngs) for a, b in steps])
        self.mix = nnx.List([ConvNorm(b, b, axes=axes, rngs=rngs) for _, b in steps])
        kernel, rare = (3, 3) if axes == 2 else (1, 1, 1), nnx.initializers.constant(-2)
        self.head = Conv(
            widths[0], outputs << axes, kernel, padding=kernel[0] // 2, bias_init=rare, rngs=rngs
        )

    def level(self, index: int, x: jax.Array, skip: jax.Array) -> jax.Array:
        return nnx.relu(self.mix[index](skip + layers.upsample(self.narrow[index](x))))

    def logits(self, x: jax.Array) -> jax.Array:
        return layers.depth_to_space(self.head(x)) if x.ndim == 4 else self.head(x)


def with_soft_tissue(images: jax.Array, grey: jax.Array) -> jax.Array:
    """Append `grey` in a soft-tissue window to the images' channels.

    Fluid and airless lung lie about 25 HU apart, which is under 2 % of the full window.
    """
    low, high = SOFT_TISSUE
    return jnp.concatenate([images, jnp.clip((grey - low) / (high - low), 0, 1)], axis=-1)
