"""Running a bundle's network on ONNX Runtime."""

import os
from collections.abc import Callable
from functools import lru_cache
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import

import numpy as np
import onnxruntime

from pandfog.errors import BundleError
from pandfog.image.arrays import Bytes, Floats
from pandfog.inference.bundle import GRAPH, INPUT, Archive, Bundle, load_bundle
from pandfog.inference.channels import blend_neighbours, decide
from pandfog.inference.preprocessing import network_input
from pandfog.inference.slab import Slab
from pandfog.process.cores import thread_pool
from pandfog.process.memory import give_memory_back

KNOWN_ANSWER_TOLERANCE = 0.001
"""The share of pixels whose label may differ, as it does a little between kinds of CPU."""


def infer_slab(slab: Slab, bundle: Bundle) -> Bytes:
    """Label each pixel of a slab.

    Each slice runs alone on one thread, so the answer is the same with any number of cores. Where
    slices lie close, every second one is mirrored and neighbours are blended, which works like
    test-time augmentation at no cost.

    Args:
        slab: slices on the network's grid, from `Prepared.slabs`.
        bundle: the model to run.

    Returns:
        The labels of the slab's slices, without its context. The bundle's channels define them.

    Raises:
        BundleError: if the network can't be loaded, or does not match the bundle's channels.
    """
    manifest = bundle.manifest
    _session(bundle)  # made once, before the threads ask for it

    def run_slice(index: int) -> Floats:
        image = network_input(slab.slices, index, slab.context)
        if manifest.mirrored and slab.context and index % 2:
            return run_network(np.ascontiguousarray(image[::-1, :, ::-1]), bundle)[:, :, ::-1]
        return run_network(image, bundle)

    with thread_pool() as pool:
        logits = list(pool.map(run_slice, range(len(slab))))
    if len(logits[0]) != len(manifest.channels):
        raise BundleError(
            f"The network gives {len(logits[0])} channels, but its bundle lists another number",
            "Correct the bundle's channels.",
        )
    if slab.context:
        blend_neighbours(logits, manifest.channels)
    return np.stack([decide(plane, manifest.channels, manifest.segments) for plane in logits])


def run_network(image: Floats, bundle: Archive[Any]) -> Floats:
    """Logits for one image. A CT model takes and gives channels first."""
    return np.asarray(_session(bundle).run(None, {INPUT: image[None]})[0][0])


@lru_cache(maxsize=2)
def check_known_answer(bundle: Bundle) -> None:
    """Refuse a bundle that this machine runs wrongly."""
    slab, expected = bundle.known_answer()
    wrong = np.mean(infer_slab(slab, bundle) != expected)
    if wrong > KNOWN_ANSWER_TOLERANCE:
        raise BundleError(
            f"The model {bundle.sha256[:12]} gets {wrong:.1%} of its known answer wrong on this "
            "machine",
            "Install onnxruntime again, or export the bundle again.",
        )


def proven_bundle(sha256: str, fetch: Callable[[], bytes]) -> Bundle:
    """Return the bundle with this hash, after checking its known answer on this machine.

    `fetch` is called unless it is the shipped bundle.
    """
    bundle = load_bundle()
    if bundle.sha256 != sha256:
        try:
            bundle = Bundle.from_bytes(fetch())
        except FileNotFoundError as error:
            raise BundleError(f"The model {sha256[:12]} is not to be had", "Publish it.") from error
    if bundle.sha256 != sha256:
        raise BundleError(
            f"The copy of the model {sha256[:12]} has another hash", "Publish it again."
        )
    check_known_answer(bundle)
    return bundle


def release_networks() -> None:
    """Free the runtime's memory. The next slab loads its network again, in about 50 ms."""
    _session.cache_clear()
    give_memory_back()


@lru_cache(maxsize=2)
def _session(bundle: Archive[Any]) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.enable_mem_pattern = False  # it would keep a plan and a buffer for every size of slice
    graph = bundle.member(GRAPH)
    try:
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # the runtime's errors share no base class
        raise BundleError(
            f"The network in the model {bundle.sha256[:12]} can't be loaded", "Export it again."
        ) from error
