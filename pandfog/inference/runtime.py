"""Running a bundle's networks on ONNX Runtime."""

import io
import os
from collections.abc import Callable
from functools import lru_cache
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read at import

import numpy as np
import onnxruntime

from pandfog.errors import BundleError
from pandfog.image.arrays import Bytes, Floats
from pandfog.image.grid import Grid
from pandfog.inference.anatomy import (
    SHORTEST_MM,
    Anatomy,
    chest_box,
    coarse_shape,
    padded_cube,
    resize,
)
from pandfog.inference.bundle import (
    ANATOMY_ANSWER,
    ANATOMY_GRAPH,
    GRAPH,
    GUIDE,
    INPUT,
    Archive,
    Bundle,
    load_bundle,
)
from pandfog.inference.channels import SURE_LOGIT, blend_neighbours, decide
from pandfog.inference.preprocessing import network_input
from pandfog.inference.slab import GUIDE_STRIDE, Slab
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
    return np.stack([decide(plane, manifest.channels, manifest.segments) for plane in logits])


def slab_logits(slab: Slab, bundle: Bundle) -> list[Floats]:
    """The (channels, rows, columns) logits of each slice. A guide confines the work to a box."""
    manifest, (_, *plane) = bundle.manifest, slab.slices.shape
    _session(bundle, GRAPH)  # made once, before the threads ask for it
    guide = slab.guide
    if guide is None:  # To a guided network, both maps being full means that nothing is known.
        guide = np.full((len(slab), 2, *(side // GUIDE_STRIDE for side in plane)), 255, np.uint8)

    def run_slice(index: int) -> Floats:
        logits = np.full((len(manifest.channels), *plane), -SURE_LOGIT, np.float32)
        if not (cells := chest_box(guide[index], manifest.preprocessing)):
            return logits
        rows, columns = (slice(c.start * GUIDE_STRIDE, c.stop * GUIDE_STRIDE) for c in cells)
        step = -1 if manifest.mirrored and slab.context and index % 2 else 1
        image = network_input(slab.slices[:, rows, columns], index, slab.context)
        inputs = {INPUT: image[::step, :, ::step]}
        if manifest.guided:
            maps = guide[index, :, cells[0], cells[1]][:, :, ::step]
            inputs[GUIDE] = np.multiply(maps, 1 / 255, dtype=np.float32)
        (found,) = _run(bundle, GRAPH, inputs)
        if len(found) != len(logits):
            raise BundleError(
                f"The network gives {len(found)} channels, but its bundle lists another number",
                "Correct the bundle's channels.",
            )
        logits[:, rows, columns] = found[:, :, ::step]
        return logits

    with thread_pool() as pool:
        return list(pool.map(run_slice, range(len(slab))))


def find_anatomy(images: Bytes, grid: Grid, bundle: Bundle) -> Anatomy | None:
    """Run the anatomy network on a whole scan, or return None if it is too short for that.

    Args:
        images: the scan on the grid, in the window of the bundle's lesion network.
        grid: the grid that was laid on it.
        bundle: the model.
    """
    if len(images) < 2 or len(images) * grid.spacing_mm[0] < SHORTEST_MM:
        return None
    owner = bundle.with_anatomy()
    assert owner.manifest.anatomy
    settings = owner.manifest.anatomy.preprocessing
    coarse = resize(images, coarse_shape(images.shape, grid.spacing_mm, settings.pixel_mm))
    hu = np.linspace(*bundle.manifest.preprocessing.window_hu, 256)
    grey = np.interp(hu, settings.window_hu, (0, 1)).astype(np.float32)[coarse]
    cube, inside = padded_cube(grey, settings.side_multiple)
    logits, votes = _run(owner, ANATOMY_GRAPH, {INPUT: cube})
    return Anatomy.from_outputs(logits, votes, inside)


def run_network(image: Floats, bundle: Archive[Any]) -> Floats:
    """The logits of a network with one input."""
    return _run(bundle, GRAPH, {INPUT: image})[0]


@lru_cache(maxsize=2)
def check_known_answer(bundle: Bundle) -> None:
    """Refuse a bundle that this machine runs wrongly."""
    slab, expected = bundle.known_answer()
    wrong, owner = np.mean(infer_slab(slab, bundle) != expected), bundle.with_anatomy()
    with np.load(io.BytesIO(owner.member(ANATOMY_ANSWER))) as known:
        logits, _ = _run(owner, ANATOMY_GRAPH, {INPUT: known["cube"]})
        wrong = max(wrong, np.mean(~(abs(logits - known["logits"]) < KNOWN_LOGIT_TOLERANCE)))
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


def _run(bundle: Archive[Any], member: str, inputs: dict[str, Floats]) -> list[Floats]:
    """Run one of a bundle's graphs on a single example."""
    batch = {name: np.ascontiguousarray(array[None]) for name, array in inputs.items()}
    return [np.asarray(output[0]) for output in _session(bundle, member).run(None, batch)]


@lru_cache(maxsize=4)
def _session(bundle: Archive[Any], member: str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if member == ANATOMY_GRAPH:  # It runs once for a scan, while nothing else does.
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
