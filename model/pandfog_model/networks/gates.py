"""The interaction modules of the PANDFOG paper (docs/papers.md).

A gate turns an ancillary decoder's features into factors for the global decoder's features. Each
factor is twice a sigmoid and starts at 1, so the global decoder sees the same scale with the gates
and without them.
"""

from collections.abc import Callable

import jax
from flax import nnx

from pandfog_model.networks.layers import Conv, Linear

ZEROS = nnx.initializers.zeros


class SpatialGate(nnx.Module):
    """Spatial squeeze and excitation (sSE), which gives one factor for each pixel."""

    def __init__(self, width: int, rngs: nnx.Rngs):
        self.squeeze = Linear(width, 1, kernel_init=ZEROS, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return 2 * nnx.sigmoid(self.squeeze(x))


class ChannelGate(nnx.Module):
    """Channel squeeze and excitation (cSE), which gives one factor for each channel."""

    def __init__(self, width: int, rngs: nnx.Rngs):
        self.squeeze = Linear(width, width // 2, rngs=rngs)
        self.excite = Linear(width // 2, width, kernel_init=ZEROS, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return 2 * nnx.sigmoid(self.excite(nnx.relu(self.squeeze(x.mean((1, 2), keepdims=True)))))


class BothGates(nnx.Module):
    """The mean of a spatial gate and a channel gate (scSE)."""

    def __init__(self, width: int, rngs: nnx.Rngs):
        self.spatial, self.channel = SpatialGate(width, rngs), ChannelGate(width, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return (self.spatial(x) + self.channel(x)) / 2


class RecombinationGate(nnx.Module):
    """Recombination and recalibration (RR; Pereira et al. 2018).

    It expands the channels, recalibrates each pixel from its surroundings, and compresses the
    channels again.
    """

    def __init__(self, width: int, rngs: nnx.Rngs):
        self.expand = Linear(width, 2 * width, rngs=rngs)
        self.squeeze = Conv(2 * width, max(1, width // 4), (3, 3), kernel_dilation=2, rngs=rngs)
        self.excite = Linear(max(1, width // 4), 2 * width, rngs=rngs)
        self.compress = Linear(2 * width, width, kernel_init=ZEROS, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.expand(x)
        return 2 * nnx.sigmoid(
            self.compress(x * nnx.sigmoid(self.excite(nnx.relu(self.squeeze(x)))))
        )


GATES: dict[str, Callable[[int, nnx.Rngs], Callable[[jax.Array], jax.Array]]] = {
    "sse": SpatialGate,
    "cse": ChannelGate,
    "scse": BothGates,
    "rr": RecombinationGate,
}
