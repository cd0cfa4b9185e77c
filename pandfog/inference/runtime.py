"""Running a bundle's networks on ONNX Runtime."""

import io
import os
from collections.abc import Callable
from functools import lru_cache
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from pandfog.errors import BundleError, one_line
from pandfog.image.arrays import Bytes, Floats, Mask
from pandfog.inference.bundle import (
    CHEST_NETWORKS,
    GRAPH,
    Archive,
    Bundle,
    load_bundle,
)
from pandfog.inference.channels import SURE_LOGIT, blend_neighbours, decide
from pandfog.inference.preprocessing import network_input
from pandfog.inference.slab import GUIDE_STRIDE, Slab, pixels_of
from pandfog.process.cores import available_cores, thread_pool
from pandfog.process.memory import give_memory_back

KNOWN_ANSWER_TOLERANCE = 0.001
"""The share of pixels whose label may differ, as it does a little between kinds of CPU."""
KNOWN_LOGIT_TOLERANCE = 0.05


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
    manifest, logits = bundle.manifest, slab_logits(slab, bundle)
    if slab.context:
        blend_neighbours(logits, manifest.channels)
    with thread_pool() as pool:
        labels = pool.map(lambda plane: decide(plane, manifest.channels, manifest.segments), logits)
        return np.stack(list(labels))


def slab_logits(slab: Slab, bundle: Bundle) -> list[Floats]:
    """The (channels, rows, columns) logits of each slice. A guide confines the work to a box."""
    manifest, (_, *plane) = bundle.manifest, slab.slices.shape
    _session(bundle, GRAPH)  # made once, before the threads ask for it
    guide = slab.guide
    if guide is None:  # Both maps being full means that nothing is known.
        guide = np.full((len(slab), 2, *(side // GUIDE_STRIDE for side in plane)), 255, np.uint8)

    def run_slice(index: int) -> Floats:
        logits = np.full((len(manifest.channels), *plane), -SURE_LOGIT, np.float32)
        if not (cells := manifest.box(guide[index])):
            return logits
        rows, columns = pixels_of(cells)
        step = -1 if manifest.mirrored and slab.context and index % 2 else 1
        image = network_input(slab.slices[:, rows, columns], index, slab.context)
        inputs = [manifest.interface.adapt_input(image[::step, :, ::step])]
        if manifest.guided:
            maps = guide[index, :, cells[0], cells[1]][:, :, ::step]
            inputs.append(np.multiply(maps, 1 / 255, dtype=np.float32))
        scores = run_graph(bundle, GRAPH, *inputs)[0]
        found = manifest.interface.to_logits(scores)
        if found.shape != (wanted := logits[:, rows, columns].shape):
            raise BundleError(
                f"The network gives the shape {scores.shape}, for {wanted[0]} listed channels",
                "It must give a score for each channel and pixel, and with interface.outputs = "
                '"classes" one for the background too.',
            )
        logits[:, rows, columns] = found[:, :, ::step]
        return logits

    with thread_pool() as pool:
        return list(pool.map(run_slice, range(len(slab))))


def run_network(image: Floats, bundle: Archive[Any]) -> Floats:
    """The logits of a network with one input."""
    return run_graph(bundle, GRAPH, image)[0]


@lru_cache(maxsize=2)
def check_known_answer(bundle: Bundle) -> None:
    """Refuse a bundle that this machine runs wrongly."""
    check_lesion_network(bundle)
    for network in CHEST_NETWORKS:
        owner = bundle.owner_of(network)
        with np.load(io.BytesIO(owner.member(network.known_answer))) as known:
            logits = run_graph(owner, network.graph, known["cube"])[0]
            _require_few(~(abs(logits - known["logits"]) < KNOWN_LOGIT_TOLERANCE), bundle)


def check_every_network(bundle: Bundle) -> None:
    """Do the same for its second opinion too, which serving checks only when it is needed."""
    check_known_answer(bundle)
    if bundle.second_opinion:
        check_lesion_network(bundle.second_opinion)


def check_lesion_network(bundle: Bundle) -> None:
    """Do the same for its lesion network alone."""
    slab, expected = bundle.known_answer()
    _require_few(infer_slab(slab, bundle) != expected, bundle)


def _require_few(mistakes: Mask, bundle: Bundle) -> None:
    if (wrong := mistakes.mean()) > KNOWN_ANSWER_TOLERANCE:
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


def run_graph(bundle: Archive[Any], member: str, *inputs: Floats) -> list[Floats]:
    """Run one of a bundle's graphs on a single example."""
    session = _session(bundle, member)
    names = [end.name for end in session.get_inputs()]
    batch = {name: np.ascontiguousarray(x[None]) for name, x in zip(names, inputs, strict=False)}
    try:
        return [np.asarray(output[0]) for output in session.run(None, batch)]
    except (InvalidArgument, ValueError) as error:
        raise BundleError(
            f"The network does not take the input that is described ({one_line(str(error))})",
            "Correct interface.slices. For a network of fixed size, give preprocessing.side.",
        ) from error


@lru_cache(maxsize=6)
def _session(bundle: Archive[Any], member: str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if member != GRAPH:  # A 3D network runs once for a scan, while nothing else does.
        options.intra_op_num_threads, options.enable_cpu_mem_arena = available_cores(), False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = 3
    options.enable_mem_pattern = False  # it would keep a plan and a buffer for every size of slice
    graph = bundle.member(member)
    try:
        return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # the runtime's errors share no base class
        raise BundleError(
            f"The network in the model {bundle.sha256[:12]} can't be loaded", "Export it again."
        ) from error
