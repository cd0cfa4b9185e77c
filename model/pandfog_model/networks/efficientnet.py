"""An EfficientNet-B0 encoder and a plain U-Net decoder.

Together they are the network of Singh et al. 2021, doi:10.1002/spe.3011.
"""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from pandfog_model.networks.layers import Conv, ConvNorm, Decoder, Encoder

STEM_WIDTH = 32
STAGES = (
    (1, 3, 1, 16),
    (2, 3, 2, 24),
    (2, 5, 2, 40),
    (3, 3, 2, 80),
    (3, 5, 1, 112),
    (4, 5, 2, 192),
    (1, 3, 1, 320),
)
"""Each stage's block count, kernel size, stride and width."""
FEATURE_STAGES = (0, 1, 2, 4, 6)
EXPANSION = 6
FINEST_WIDTH = 16


class MobileBlock(nnx.Module):
    """An inverted bottleneck with squeeze and excitation. The first block does not expand."""

    def __init__(
        self, inputs: int, outputs: int, *, size: int, stride: int, expand: bool, rngs: nnx.Rngs
    ):
        width = inputs * EXPANSION if expand else inputs
        self.expand = ConvNorm(inputs, width, size=1, rngs=rngs) if expand else None
        self.depthwise = ConvNorm(width, width, size=size, stride=stride, groups=width, rngs=rngs)
        self.squeeze = Conv(width, inputs // 4, (1, 1), rngs=rngs)
        self.excite = Conv(inputs // 4, width, (1, 1), rngs=rngs)
        self.project = ConvNorm(width, outputs, size=1, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = nnx.silu(self.depthwise(nnx.silu(self.expand(x)) if self.expand else x))
        y = self.project(
            y * nnx.sigmoid(self.excite(nnx.silu(self.squeeze(y.mean((1, 2), keepdims=True)))))
        )
        return x + y if x.shape == y.shape else y


class EfficientNetB0(Encoder):
    """EfficientNet-B0 without its classification head."""

    widths = tuple(STAGES[stage][3] for stage in FEATURE_STAGES)

    def __init__(self, *, rngs: nnx.Rngs):
        self.stem = ConvNorm(3, STEM_WIDTH, stride=2, rngs=rngs)
        self.stages, inputs = nnx.List[nnx.List[MobileBlock]](), STEM_WIDTH
        for index, (count, size, stride, width) in enumerate(STAGES):
            shapes = [(inputs, stride), *[(width, 1)] * (count - 1)]
            blocks = [
                MobileBlock(a, width, size=size, stride=s, expand=index > 0, rngs=rngs)
                for a, s in shapes
            ]
            self.stages.append(nnx.List(blocks))
            inputs = width

    def __call__(self, images: jax.Array) -> list[jax.Array]:
        x, outputs = nnx.silu(self.stem(images)), []
        for stage in self.stages:
            for block in stage:
                x = block(x)
            outputs.append(x)
        return [outputs[stage] for stage in FEATURE_STAGES]

    def timm_names(self) -> Iterator[tuple[str, nnx.Module]]:
        yield from (("conv_stem", self.stem.conv), ("bn1", self.stem.norm))
        for number, stage in enumerate(self.stages):
            for index, block in enumerate(stage):
                name = f"blocks.{number}.{index}"
                parts = {"dw": block.depthwise, "pw": block.project}
                if block.expand:
                    parts = {"pw": block.expand, "dw": block.depthwise, "pwl": block.project}
                for n, (kind, part) in enumerate(parts.items(), 1):
                    yield from ((f"{name}.conv_{kind}", part.conv), (f"{name}.bn{n}", part.norm))
                yield from (
                    (f"{name}.se.conv_reduce", block.squeeze),
                    (f"{name}.se.conv_expand", block.excite),
                )


class UNetUp(nnx.Module):
    """Upsamples bilinearly, concatenates the skip connection, and applies two convolutions."""

    def __init__(self, inputs: int, outputs: int, *, rngs: nnx.Rngs):
        self.first = ConvNorm(inputs, outputs, rngs=rngs)
        self.second = ConvNorm(outputs, outputs, rngs=rngs)

    def __call__(self, x: jax.Array, *skips: jax.Array) -> jax.Array:
        x = jnp.concatenate([bilinear(x), *skips], axis=3)
        return nnx.relu(self.second(nnx.relu(self.first(x))))


def bilinear(x: jax.Array) -> jax.Array:
    """Double the rows and columns by bilinear interpolation."""
    batch, rows, columns, channels = x.shape
    enlarged: jax.Array = jax.image.resize(x, (batch, 2 * rows, 2 * columns, channels), "linear")
    return enlarged


class UNetDecoder(Decoder):
    """A U-Net decoder whose width halves at each level."""

    def __init__(self, widths: Sequence[int], outputs: int, *, rngs: nnx.Rngs):
        *skips, coarsest = widths
        self.widths = tuple(FINEST_WIDTH << level for level in range(len(skips), 0, -1))
        steps = zip((coarsest, *self.widths[:-1]), reversed(skips), self.widths, strict=True)
        self.ups = nnx.List(
            [UNetUp(below + skip, width, rngs=rngs) for below, skip, width in steps]
        )
        self.last = UNetUp(self.widths[-1], FINEST_WIDTH, rngs=rngs)
        self.head = Conv(FINEST_WIDTH, outputs, (3, 3), padding=1, rngs=rngs)

    def level(self, index: int, x: jax.Array, skip: jax.Array) -> jax.Array:
        return self.ups[index](x, skip)

    def logits(self, x: jax.Array) -> jax.Array:
        return self.head(self.last(x))
