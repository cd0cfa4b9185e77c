"""Writes timm_features.npz, which the encoders are tested against.

Run it with a Python that has timm.
"""

from pathlib import Path

import numpy as np

STORED = Path(__file__).with_suffix(".npz")
EVERY = 23
"""One value in this many is kept, which meets every channel and every place."""


def image():
    return np.random.default_rng(0).standard_normal((1, 64, 96, 3), dtype=np.float32)


if __name__ == "__main__":
    import timm
    import torch

    features = {}
    for name in ("resnext50_32x4d.a1h_in1k", "efficientnet_b0.ra_in1k"):
        with torch.no_grad():
            levels = timm.create_model(name, pretrained=True, features_only=True).eval()(
                torch.tensor(image()).permute(0, 3, 1, 2)
            )
        features |= {
            f"timm/{name}/{n}": level.permute(0, 2, 3, 1).numpy().ravel()[::EVERY]
            for n, level in enumerate(levels)
        }
    np.savez_compressed(STORED, **features)
