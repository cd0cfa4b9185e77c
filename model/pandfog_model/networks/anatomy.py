"""The anatomy network: a small 3D U-Net that sees the whole scan in coarse voxels."""

import jax
from flax import nnx

from pandfog.inference.anatomy import Part, Vote
from pandfog_model.networks.compact import CompactDecoder, CompactEncoder, with_soft_tissue
from pandfog_model.networks.layers import Conv, ConvNorm
from pandfog_model.recipe import NetworkConfig


class AnatomyNetwork(nnx.Module):
    """Outlines the lungs and effusion, and judges how the chest lies in the scan."""

    def __init__(self, config: NetworkConfig, *, rngs: nnx.Rngs):
        self.encoder = CompactEncoder(config.widths, inputs=2, axes=3, rngs=rngs)
        self.decoder = CompactDecoder(config.widths, len(Part), axes=3, rngs=rngs)
        coarsest = config.widths[-1]
        self.survey = ConvNorm(coarsest, coarsest, axes=3, rngs=rngs)
        self.votes = Conv(coarsest, len(Vote), (1, 1, 1), padding=0, rngs=rngs)

    def __call__(self, images: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Map (batch, slices, rows, columns, 1) images to the logits of each `Part`, and to votes.

        The logits are at half resolution, as `pandfog.inference.anatomy.unfold` takes them. Each
        position of the coarsest level casts every `Vote`, so the network takes scans of any size.
        """
        features = self.encoder(with_soft_tissue(images, images))
        return self.decoder(features)[0], self.votes(nnx.relu(self.survey(features[-1])))
