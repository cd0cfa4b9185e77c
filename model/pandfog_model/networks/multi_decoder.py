"""The multi-decoder network of the PANDFOG paper (docs/papers.md), for any encoder and decoder.

All sites share one encoder and one global decoder. In training, a site's ancillary decoder runs
beside the global decoder and gates its features. The module holds the normalisation and the
ancillary path of one site at a time, and `Learner` swaps them.

Images are (batch, rows, columns, 3) in 0..1: a slice between its two context slices. The served
logits have the same shape. Their channels are lung, lesion, and consolidation rather than ground
glass.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from pandfog_model.networks.compact import CompactDecoder, CompactEncoder
from pandfog_model.networks.efficientnet import EfficientNetB0, UNetDecoder
from pandfog_model.networks.gates import GATES
from pandfog_model.networks.layers import Decoder, Encoder
from pandfog_model.networks.resnext import ResNeXt50, SeparableDecoder
from pandfog_model.recipe import NetworkConfig

LARGE_ENCODERS: dict[str, Callable[..., Encoder]] = {
    "resnext50": ResNeXt50,
    "efficientnet-b0": EfficientNetB0,
}
DECODERS: dict[str, Callable[..., Decoder]] = {
    "compact": CompactDecoder,
    "separable": SeparableDecoder,
    "unet": UNetDecoder,
}


class AncillaryPath(nnx.Module):
    """A site's ancillary decoder, and the gates through which it steers the global one."""

    def __init__(self, config: NetworkConfig, widths: Sequence[int], *, rngs: nnx.Rngs):
        self.decoder = DECODERS[config.decoder](widths, config.outputs, rngs=rngs)
        self.gates = nnx.List([GATES[config.gate](width, rngs) for width in self.decoder.widths])

    def __call__(self, features: Sequence[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
        """Return the ancillary decoder's scores, and the gate factors for each level."""
        scores, levels = self.decoder(features)
        gates = [gate(jax.lax.stop_gradient(x)) for gate, x in zip(self.gates, levels, strict=True)]
        return scores, gates


class MultiDecoder(nnx.Module):
    """An encoder, a global decoder and one site's ancillary path."""

    def __init__(self, config: NetworkConfig, *, rngs: nnx.Rngs):
        self.grey_mean, self.grey_spread = config.standardise
        large = LARGE_ENCODERS.get(config.encoder)
        self.encoder = large(rngs=rngs) if large else CompactEncoder(config.widths, rngs=rngs)
        self.decoder = DECODERS[config.decoder](self.encoder.widths, config.outputs, rngs=rngs)
        self.ancillary = AncillaryPath(config, self.encoder.widths, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        """Return the served logits as the exported model does, without the ancillary path."""
        return served(self.decoder(self.encode(images))[0])

    def encode(self, images: jax.Array) -> list[jax.Array]:
        """Standardise the images, and return the encoder's feature maps."""
        if (self.grey_mean, self.grey_spread) != (0, 1):
            images = (images - self.grey_mean) / self.grey_spread
        return self.encoder(images)


def served(scores: jax.Array) -> jax.Array:
    """Convert a decoder's scores to the three logits that a bundle serves.

    Three scores are returned unchanged. Four are softmax logits of background, healthy lung, ground
    glass and consolidation, and are converted to the same three log odds.
    """
    if scores.shape[-1] == 3:
        return scores
    outside, clear, ground_glass, consolidation = jnp.split(scores, 4, axis=-1)
    lesion = jnp.logaddexp(ground_glass, consolidation)
    odds = (
        jnp.logaddexp(clear, lesion) - outside,
        lesion - jnp.logaddexp(outside, clear),
        consolidation - ground_glass,
    )
    return jnp.concatenate(odds, axis=-1)
