"""Makes a bundle of a user's own ONNX network. This needs none of the training libraries."""

import io
import tomllib
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from pandfog.errors import BundleError, SettingsError, list_problems
from pandfog.image.segments import STANDARD_SEGMENTS
from pandfog.image.volume import Volume
from pandfog.inference.bundle import GRAPH, KNOWN_ANSWER, Bundle, Manifest
from pandfog.inference.grid_fitting import GriddedScan
from pandfog.inference.preprocessing import Preprocessing
from pandfog.inference.runtime import check_known_answer, infer_slab
from pandfog.inference.slab import Slab
from pandfog.phantom import chest_phantom

KEYS = {"name", "licence", "preprocessing", "segments", "channels", "mirrored", "interface"}
OPACITY_SLICE = 23
"""The index of a slice of the phantom that has opacities."""


def wrap(network: Path, description: Path) -> Bundle:
    """Pack an ONNX file with its description, and record what it gives for a synthetic slice.

    Raises:
        SettingsError: If either file can't be read, or the description is invalid.
        BundleError: If the network does not run as it is described.
    """
    fix = "docs/training.md describes both files."
    try:
        graph, table = network.read_bytes(), tomllib.loads(description.read_text("utf-8-sig"))
        if unknown := set(table) - KEYS:
            raise ValueError(f"unknown keys: {', '.join(sorted(unknown))}")
        table["segments"] = [*STANDARD_SEGMENTS, *table.get("segments", ())]
        if "channels" in table:  # TOML has no null, which is what marks lung in a bundle.
            table["channels"] = [
                channel | {"segment": None} if channel.get("segment") == "lung" else channel
                for channel in table["channels"]
            ]
        manifest = Manifest(**{"mirrored": False} | table, provenance={"wrapped": True})
    except ValidationError as error:
        raise SettingsError(f"{description}: {list_problems(error.errors())}", fix) from error
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise SettingsError(f"{network} or {description} can't be used ({error})", fix) from error
    slab, answer = known_slab(manifest.preprocessing), io.BytesIO()
    labels = infer_slab(slab, Bundle.pack(manifest, {GRAPH: graph}))
    if not labels.any():
        raise BundleError(
            "The network marks nothing in a synthetic chest",
            "Check the description's window, input range and channels.",
        )
    np.savez_compressed(answer, slices=slab.slices, context=slab.context, labels=labels)
    bundle = Bundle.pack(manifest, {GRAPH: graph, KNOWN_ANSWER: answer.getvalue()})
    check_known_answer(bundle)
    return bundle


def known_slab(settings: Preprocessing) -> Slab:
    """One slice of the phantom with its context, on which a bundle's answer is recorded."""
    gridded = GriddedScan.fit(Volume.from_array(*chest_phantom(slices=48)), settings)
    needed = gridded.grid.with_context(OPACITY_SLICE, OPACITY_SLICE + 1)
    return Slab(gridded.images[needed], gridded.grid.context)
