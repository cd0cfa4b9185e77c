"""The lobe network: a small 3D U-Net that finds the fissures from the lungs' shape."""

import jax
from flax import nnx

from pandfog.inference.fissures import FISSURES
from pandfog_model.networks.compact import CompactDecoder, CompactEncoder
from pandfog_model.recipe import LobeConfig

INPUTS = 5
"""The channels of `pandfog.inference.fissures.network_input`."""


class LobeNetwork(nnx.Module):
    """Says for each voxel of the lungs on which side of each fissure it lies."""

    def __init__(self, config: LobeConfig, *, rngs: nnx.Rngs):
        self.encoder = CompactEncoder(config.widths, inputs=INPUTS, axes=3, rngs=rngs)
        self.decoder = CompactDecoder(config.widths, len(FISSURES), axes=3, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        """Return logits at half resolution, as `pandfog.inference.anatomy.unfold` takes them."""
        return self.decoder(self.encoder(images))[0]
