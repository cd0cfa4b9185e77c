"""Paper 1's multi-decoder network.

One encoder and one global decoder serve every site, each site with its own normalisation. In training, a site's
ancillary decoder works beside the global one and gates it. `POOLED` is the path for a site never seen: a
normalisation fitted to all sites together, no ancillary decoder and no gates. That path is the one exported.

Images are (batch, rows, columns, 3): the slice between its two context slices, in 0..1. Logits have the same shape,
and say: lung, lesion, and consolidation rather than ground glass.
"""

from collections.abc import Sequence
from itertools import pairwise
from urllib.parse import quote

import jax
from flax import nnx

from pandfog_model.recipe import NetworkConfig

POOLED = "pooled"
OUTPUTS = 3


def site_key(site: str) -> str:
    """The name under which a site's own parameters are kept, which can't clash with any layer's."""
    return f"site:{quote(site, safe='')}"


def upsample(x: jax.Array) -> jax.Array:
    return x.repeat(2, axis=1).repeat(2, axis=2)


def depth_to_space(x: jax.Array) -> jax.Array:
    """Each pixel's channels become 2 x 2 pixels with a quarter as many."""
    batch, rows, columns, _ = x.shape
    quads = x.reshape(batch, rows, columns, 2, 2, -1)
    return quads.transpose(0, 1, 3, 2, 4, 5).reshape(batch, 2 * rows, 2 * columns, -1)


class ConvNorm(nnx.Module):
    """A convolution shared by all sites, then each site's own batch normalisation."""

    def __init__(
        self, inputs: int, outputs: int, keys: Sequence[str], *, size: int = 3, stride: int = 1, rngs: nnx.Rngs
    ):
        pad = (size - 1) // 2
        self.conv = nnx.Conv(inputs, outputs, (size, size), stride, padding=pad, use_bias=False, rngs=rngs)
        self.norms = nnx.Dict({key: nnx.BatchNorm(outputs, momentum=0.98, rngs=rngs) for key in keys})

    def __call__(self, x: jax.Array, key: str) -> jax.Array:
        normalised: jax.Array = self.norms[key](self.conv(x))
        return normalised


class Stage(nnx.Module):
    """Halves the resolution, then refines with a residual block. The first stage is costly, and has no block."""

    def __init__(self, inputs: int, width: int, keys: Sequence[str], *, first: bool, rngs: nnx.Rngs):
        self.down = ConvNorm(inputs, width, keys, size=4 if first else 3, stride=2, rngs=rngs)
        self.block = nnx.List([] if first else [ConvNorm(width, width, keys, rngs=rngs) for _ in range(2)])

    def __call__(self, x: jax.Array, key: str) -> jax.Array:
        x = nnx.relu(self.down(x, key))
        if not self.block:
            return x
        inner, outer = self.block
        return nnx.relu(x + outer(nnx.relu(inner(x, key)), key))


class Encoder(nnx.Module):
    def __init__(self, widths: Sequence[int], keys: Sequence[str], *, rngs: nnx.Rngs):
        steps = enumerate(pairwise((3, *widths)))
        self.stages = nnx.List([Stage(a, b, keys, first=i == 0, rngs=rngs) for i, (a, b) in steps])

    def __call__(self, images: jax.Array, key: str) -> list[jax.Array]:
        """Features at each resolution, the finest first."""
        features = [images]
        for stage in self.stages:
            features.append(stage(features[-1], key))
        return features[1:]


class Decoder(nnx.Module):
    def __init__(self, widths: Sequence[int], keys: Sequence[str], *, rngs: nnx.Rngs):
        steps = list(pairwise(reversed(widths)))
        self.narrow = nnx.List([ConvNorm(a, b, keys, size=1, rngs=rngs) for a, b in steps])
        self.mix = nnx.List([ConvNorm(b, b, keys, rngs=rngs) for _, b in steps])
        self.head = nnx.Conv(
            widths[0], 4 * OUTPUTS, (3, 3), padding=1, bias_init=nnx.initializers.constant(-2), rngs=rngs
        )

    def __call__(
        self, features: Sequence[jax.Array], key: str, gates: Sequence[jax.Array] = ()
    ) -> tuple[jax.Array, list[jax.Array]]:
        """The logits, and the features at each level, the coarsest first."""
        *skips, x = features
        levels = []
        for level, (narrow, mix, skip) in enumerate(zip(self.narrow, self.mix, reversed(skips), strict=True)):
            x = nnx.relu(mix(skip + upsample(narrow(x, key)), key))
            if gates:
                x = x * gates[level]
            levels.append(x)
        return depth_to_space(self.head(x)), levels


class AncillaryPath(nnx.Module):
    """One site's own decoder, and the spatial squeeze-and-excitation gates through which it steers the global one."""

    def __init__(self, widths: Sequence[int], key: str, *, rngs: nnx.Rngs):
        self.decoder = Decoder(widths, [key], rngs=rngs)
        zeros = nnx.initializers.zeros
        self.squeeze = nnx.List([nnx.Linear(w, 1, kernel_init=zeros, rngs=rngs) for w in reversed(widths[:-1])])

    def __call__(self, features: Sequence[jax.Array], key: str) -> tuple[jax.Array, list[jax.Array]]:
        logits, levels = self.decoder(features, key)
        # Twice the sigmoid starts at 1, so the global decoder sees the same scale with the gates and without.
        pairs = zip(self.squeeze, levels, strict=True)
        return logits, [2 * nnx.sigmoid(squeeze(jax.lax.stop_gradient(x))) for squeeze, x in pairs]


class MultiDecoder(nnx.Module):
    def __init__(self, config: NetworkConfig, sites: Sequence[str], *, rngs: nnx.Rngs):
        keys = [site_key(site) for site in sites]
        self.encoder = Encoder(config.widths, [POOLED, *keys], rngs=rngs)
        self.decoder = Decoder(config.widths, [POOLED, *keys], rngs=rngs)
        self.ancillary = nnx.Dict({key: AncillaryPath(config.widths, key, rngs=rngs) for key in keys})

    def __call__(self, images: jax.Array) -> jax.Array:
        """Logits for any site."""
        return self.decoder(self.encoder(images, POOLED), POOLED)[0]

    def at_site(self, images: jax.Array, key: str) -> tuple[jax.Array, jax.Array]:
        """The gated global logits and the ancillary logits, for images of one training site."""
        features = self.encoder(images, key)
        ancillary_logits, gates = self.ancillary[key](features, key)
        return self.decoder(features, key, gates)[0], ancillary_logits
