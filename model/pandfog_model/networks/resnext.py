"""A ResNeXt-50 (32 x 4d) encoder, and a decoder of separable transposed convolutions.

Both follow the PANDFOG paper (docs/papers.md).
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import jax
import jax.numpy as jnp
from flax import nnx

from pandfog_model.networks import layers
from pandfog_model.networks.layers import Conv, ConvNorm, Decoder, Encoder

BLOCKS = (3, 4, 6, 3)
GROUPS = 32
HEAD_WIDTH = 32


class Bottleneck(nnx.Module):
    """A residual bottleneck block with a grouped 3 x 3 convolution."""

    def __init__(self, inputs: int, outputs: int, *, stride: int, rngs: nnx.Rngs):
        width = outputs // 2
        self.narrow = ConvNorm(inputs, width, size=1, rngs=rngs)
        self.grouped = ConvNorm(width, width, stride=stride, groups=GROUPS, rngs=rngs)
        self.widen = ConvNorm(width, outputs, size=1, rngs=rngs)
        self.shortcut = (
            ConvNorm(inputs, outputs, size=1, stride=stride, rngs=rngs)
            if inputs != outputs
            else None
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        change = self.widen(nnx.relu(self.grouped(nnx.relu(self.narrow(x)))))
        return nnx.relu(change + (self.shortcut(x) if self.shortcut else x))


class ResNeXt50(Encoder):
    """ResNeXt-50 without its classification head."""

    widths = (64, 256, 512, 1024, 2048)

    def __init__(self, *, rngs: nnx.Rngs):
        self.stem = ConvNorm(3, self.widths[0], size=7, stride=2, rngs=rngs)
        self.stages = nnx.List[nnx.List[Bottleneck]]()
        for index, ((inputs, width), count) in enumerate(
            zip(pairwise(self.widths), BLOCKS, strict=True)
        ):
            first = Bottleneck(inputs, width, stride=2 if index else 1, rngs=rngs)
            rest = [Bottleneck(width, width, stride=1, rngs=rngs) for _ in range(count - 1)]
            self.stages.append(nnx.List([first, *rest]))

    def __call__(self, images: jax.Array) -> list[jax.Array]:
        features = [nnx.relu(self.stem(images))]
        # Padded here, because jax2onnx drops a pool's own padding. After a ReLU, zeros change no
        # maximum.
        x = nnx.max_pool(
            jnp.pad(features[0], ((0, 0), (1, 1), (1, 1), (0, 0))),
            window_shape=(3, 3),
            strides=(2, 2),
        )
        for stage in self.stages:
            for block in stage:
                x = block(x)
            features.append(x)
        return features

    def timm_names(self) -> Iterator[tuple[str, nnx.Module]]:
        yield from (("conv1", self.stem.conv), ("bn1", self.stem.norm))
        for number, stage in enumerate(self.stages, 1):
            for index, block in enumerate(stage):
                name = f"layer{number}.{index}"
                for n, part in enumerate((block.narrow, block.grouped, block.widen), 1):
                    yield from ((f"{name}.conv{n}", part.conv), (f"{name}.bn{n}", part.norm))
                if block.shortcut:
                    yield f"{name}.downsample.0", block.shortcut.conv
                    yield f"{name}.downsample.1", block.shortcut.norm


class SeparableUp(nnx.Module):
    """Doubles the resolution with a separable 3 x 3 transposed convolution.

    A 1 x 1 convolution first reduces the channels to a quarter, and another restores the width.
    """

    def __init__(self, inputs: int, outputs: int, *, rngs: nnx.Rngs):
        width = max(inputs // 4, HEAD_WIDTH)
        self.narrow = ConvNorm(inputs, width, size=1, rngs=rngs)
        self.depthwise = ConvNorm(width, width, groups=width, rngs=rngs)
        self.pointwise = ConvNorm(width, width, size=1, rngs=rngs)
        self.widen = ConvNorm(width, outputs, size=1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu(self.narrow(x))
        # A transposed convolution of stride 2 is a plain one over the pixels with zeros between
        # them.
        spread = layers.depth_to_space(jnp.concatenate([x, *[jnp.zeros_like(x)] * 3], axis=3))
        return nnx.relu(self.widen(nnx.relu(self.pointwise(self.depthwise(spread)))))


class SeparableDecoder(Decoder):
    """A decoder of `SeparableUp` blocks that adds its skip connections."""

    def __init__(self, widths: Sequence[int], outputs: int, *, rngs: nnx.Rngs):
        steps = list(pairwise(reversed(widths)))
        self.widths = tuple(b for _, b in steps)
        self.ups = nnx.List([SeparableUp(a, b, rngs=rngs) for a, b in steps])
        self.last = SeparableUp(widths[0], HEAD_WIDTH, rngs=rngs)
        self.head = Conv(
            HEAD_WIDTH, outputs, (1, 1), bias_init=nnx.initializers.constant(-2), rngs=rngs
        )

    def level(self, index: int, x: jax.Array, skip: jax.Array) -> jax.Array:
        return skip + self.ups[index](x)

    def logits(self, x: jax.Array) -> jax.Array:
        return self.head(self.last(x))
