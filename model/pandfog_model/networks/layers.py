"""The layers and base classes that the encoders and decoders are built from."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

DENSE_CHANNELS = 128


def _lecun_normal(
    key: jax.Array, shape: Sequence[int], dtype: DTypeLike = jnp.float32
) -> jax.Array:
    """Draw LeCun normal weights with NumPy.

    JAX would compile its initialiser for each shape, which takes minutes for a large network.
    """
    drawn = np.random.default_rng(np.asarray(jax.random.key_data(key))).standard_normal(
        shape, np.float32
    )
    return jnp.asarray((drawn / math.sqrt(math.prod(shape[:-1]))).astype(dtype))


Conv = partial(nnx.Conv, kernel_init=_lecun_normal)
Linear = partial(nnx.Linear, kernel_init=_lecun_normal)


def upsample(x: jax.Array) -> jax.Array:
    """Double every spatial axis by repeating each pixel."""
    for axis in range(1, x.ndim - 1):
        x = x.repeat(2, axis=axis)
    return x


def depth_to_space(x: jax.Array) -> jax.Array:
    """Rearrange each pixel into 2 x 2 pixels with a quarter as many channels."""
    batch, rows, columns, _ = x.shape
    quads = x.reshape(batch, rows, columns, 2, 2, -1)
    return quads.transpose(0, 1, 3, 2, 4, 5).reshape(batch, 2 * rows, 2 * columns, -1)


class ConvNorm(nnx.Module):
    """A convolution followed by batch normalisation.

    All sites share the kernel, and each site has its own normalisation.

    On a CPU, XLA's gradient of a grouped or 3D convolution is up to forty times slower than that
    of an equivalent formulation. Setting `regrouped` selects the faster one.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        size: int = 3,
        stride: int = 1,
        groups: int = 1,
        axes: int = 2,
        rngs: nnx.Rngs,
    ):
        self.size, self.stride, self.groups, self.pad = size, stride, groups, (size - 1) // 2
        self.regrouped = False
        self.conv = Conv(
            inputs,
            outputs,
            (size,) * axes,
            stride,
            padding=self.pad,
            feature_group_count=groups,
            use_bias=False,
            rngs=rngs,
        )
        self.norm = nnx.BatchNorm(outputs, momentum=0.98, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.regrouped and (x.ndim == 5 or self.groups > 1):
            kernel = self.conv.kernel[...].astype(x.dtype)
            grouped = self._shifted if kernel.shape[2] == 1 else self._block_diagonal
            convolved = self._by_slices(x, kernel) if x.ndim == 5 else grouped(x, kernel)
        else:
            convolved = self.conv(x)
        normalised: jax.Array = self.norm(convolved)
        return normalised

    def _by_slices(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        """Compute a 3D convolution as a 2D one, with neighbouring slices as further channels."""
        padded = jnp.pad(x, ((0, 0), (self.pad, self.pad), (0, 0), (0, 0), (0, 0)))
        near = [padded[:, i : i + x.shape[1] : self.stride] for i in range(self.size)]
        stacked = jnp.concatenate(near, axis=4)
        convolved = self._dense(jax.lax.collapse(stacked, 0, 2), jnp.concatenate(kernel, axis=2))
        return convolved.reshape(*stacked.shape[:2], *convolved.shape[1:])

    def _shifted(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        """Compute a depthwise convolution as a weighted sum of shifted copies of the input."""
        _, rows, columns, _ = x.shape
        padded = jnp.pad(x, ((0, 0), (self.pad, self.pad), (self.pad, self.pad), (0, 0)))
        first, *rest = (
            padded[:, i : i + rows : self.stride, j : j + columns : self.stride] * kernel[i, j, 0]
            for i, j in product(range(self.size), repeat=2)
        )
        return sum(rest, first)

    def _block_diagonal(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        """Compute a grouped convolution as dense ones with block-diagonal kernels."""
        width, pieces = kernel.shape[2], x.shape[3] // DENSE_CHANNELS
        group = jnp.arange(DENSE_CHANNELS) // width
        dense = (
            jnp.tile(part, (1, 1, DENSE_CHANNELS // width, 1)) * (group[:, None] == group)
            for part in jnp.split(kernel, pieces, axis=3)
        )
        parts = zip(jnp.split(x, pieces, axis=3), dense, strict=True)
        return jnp.concatenate([self._dense(part, weights) for part, weights in parts], axis=3)

    def _dense(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.lax.conv_general_dilated(
            x,
            kernel,
            window_strides=(self.stride,) * 2,
            padding=[(self.pad, self.pad)] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )


class Encoder(nnx.Module):
    """The base class of encoders, which map images to feature maps, the finest first."""

    widths: tuple[int, ...]
    """The channels of its features: at half resolution, a quarter, and so on."""

    def __call__(self, images: jax.Array) -> list[jax.Array]:
        raise NotImplementedError

    def timm_names(self) -> Iterator[tuple[str, nnx.Module]]:
        """Yield each layer that has ImageNet weights, with its name in timm."""
        return iter(())


class Decoder(nnx.Module):
    """The base class of decoders, which map an encoder's feature maps to logits.

    Subclasses implement `level` and `logits`.
    """

    widths: tuple[int, ...]
    """The channels at each level, the coarsest first."""

    def __call__(
        self, features: Sequence[jax.Array], gates: Sequence[jax.Array] = ()
    ) -> tuple[jax.Array, list[jax.Array]]:
        """Return the logits and each level's features, which `gates` multiply if given."""
        *skips, x = features
        levels = []
        for index, skip in enumerate(reversed(skips)):
            x = self.level(index, x, skip)
            if gates:
                x = x * gates[index]
            levels.append(x)
        return self.logits(x), levels

    def level(self, index: int, x: jax.Array, skip: jax.Array) -> jax.Array:
        """Upsample `x`, and combine it with the encoder's features at that resolution."""
        raise NotImplementedError

    def logits(self, x: jax.Array) -> jax.Array:
        """Map the last level's features to logits at the image's resolution."""
        raise NotImplementedError
