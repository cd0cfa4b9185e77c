"""The multi-decoder network of the PANDFOG paper (docs/papers.md), for any encoder and decoder.

All sites share one encoder and one global decoder. In training, a site's ancillary decoder runs
beside the global decoder and gates its features. The module holds the normalisation and the
ancillary path of one site at a time, and `Learner` swaps them.

Images are (batch, rows, columns, 3) in 0..1: a slice between its two context slices. The served
logits have the same rows and columns, and the channels of `Output`. A guided network also takes the
anatomy's lung and effusion at quarter resolution, and only a guided one gives effusion.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from pandfog.inference.slab import GUIDE_STRIDE
from pandfog_model.networks.compact import CompactDecoder, CompactEncoder, with_soft_tissue
from pandfog_model.networks.efficientnet import EfficientNetB0, UNetDecoder
from pandfog_model.networks.gates import GATES
from pandfog_model.networks.layers import Conv, Decoder, Encoder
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
        self.decoder = _decoder(config, widths, rngs)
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
        self.is_softmax = config.outputs == 4
        if large := LARGE_ENCODERS.get(config.encoder):
            self.encoder = large(rngs=rngs)
        else:
            self.encoder = CompactEncoder(config.widths, inputs=3 + config.is_guided, rngs=rngs)
        self.decoder = _decoder(config, self.encoder.widths, rngs)
        self.ancillary = AncillaryPath(config, self.encoder.widths, rngs=rngs)
        self.guide = (
            Conv(2, config.widths[1], (3, 3), padding=1, rngs=rngs) if config.is_guided else None
        )

    def __call__(self, images: jax.Array, guide: jax.Array | None = None) -> jax.Array:
        """Return the served logits as the exported model does, without the ancillary path."""
        return self.served(self.decoder(self.encode(images, guide))[0])

    def encode(self, images: jax.Array, guide: jax.Array | None) -> list[jax.Array]:
        """Standardise the images, and return the encoder's feature maps."""
        if self.guide:
            images = with_soft_tissue(images, jnp.split(images, 3, axis=3)[1])
        if (self.grey_mean, self.grey_spread) != (0, 1):
            images = (images - self.grey_mean) / self.grey_spread
        if self.guide and isinstance(self.encoder, CompactEncoder):
            if guide is None:  # Both maps being full means that nothing is known.
                guide = jnp.ones_like(images[:, ::GUIDE_STRIDE, ::GUIDE_STRIDE, :2])
            return self.encoder(images, self.guide(guide))
        return self.encoder(images)

    def served(self, scores: jax.Array) -> jax.Array:
        """Convert a decoder's scores to the logits that a bundle serves."""
        return log_odds(scores) if self.is_softmax else scores


def _decoder(config: NetworkConfig, widths: Sequence[int], rngs: nnx.Rngs) -> Decoder:
    return DECODERS[config.decoder](widths, config.outputs + config.is_guided, rngs=rngs)


def log_odds(scores: jax.Array) -> jax.Array:
    """Convert softmax logits to the log odds of lung, lesion and consolidation.

    The four scores are those of background, healthy lung, ground glass and consolidation.
    """
    outside, clear, ground_glass, consolidation = jnp.split(scores, 4, axis=-1)
    lesion = jnp.logaddexp(ground_glass, consolidation)
    odds = (
        jnp.logaddexp(clear, lesion) - outside,
        lesion - jnp.logaddexp(outside, clear),
        consolidation - ground_glass,
    )
    return jnp.concatenate(odds, axis=-1)
