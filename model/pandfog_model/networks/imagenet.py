"""timm's ImageNet weights, from the Hugging Face Hub or from a file."""

import os
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read at import

import jax.numpy as jnp
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from safetensors.numpy import load_file

from pandfog.errors import TrainingError
from pandfog_model.networks.layers import Encoder

FILE = "model.safetensors"
NORM_NAMES = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
CONV_NAMES = {"kernel": "weight", "bias": "bias"}


def load_imagenet(encoder: Encoder, source: str) -> None:
    """Load ImageNet weights into an encoder, in place.

    Args:
        encoder: The encoder to fill.
        source: A repository on the Hub, or the path of its `model.safetensors`.

    Raises:
        TrainingError: If the weights can't be read, or don't fit the encoder.
    """
    fix = (
        "Check the network, "
        f"or download the repository's {FILE} and give its path as network.pretrained."
    )
    try:
        tensors = load_file(source if Path(source).is_file() else hf_hub_download(source, FILE))
    except (OSError, ValueError, SafetensorError) as error:
        raise TrainingError(f"The ImageNet weights {source} can't be had ({error})", fix) from error
    for name, layer in encoder.timm_names():
        names = NORM_NAMES if isinstance(layer, nnx.BatchNorm) else CONV_NAMES
        for ours, theirs in names.items():
            if (variable := getattr(layer, ours)) is None:
                continue
            value = tensors.get(f"{name}.{theirs}")
            if value is not None and value.ndim == 4:
                value = value.transpose(2, 3, 1, 0)
            if value is None or value.shape != variable.shape:
                raise TrainingError(
                    f"{source} is not for this encoder: {name}.{theirs} does not fit", fix
                )
            variable[...] = jnp.asarray(value, jnp.float32)
