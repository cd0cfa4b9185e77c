"""Exports a checkpoint as a model bundle."""

from importlib.metadata import version
from typing import Any

import jax
import numpy as np
import onnx
from flax import nnx

from pandfog.image.volume import Volume
from pandfog.inference.bundle import GRAPH, KNOWN_ANSWER, WEIGHTS, Archive, Bundle, Manifest
from pandfog.inference.channels import decide
from pandfog.inference.preprocessing import Preprocessing, network_input
from pandfog.inference.runtime import check_known_answer
from pandfog.inference.slab import Slab
from pandfog.phantom import chest_phantom
from pandfog.pipeline import prepare
from pandfog.xray import classifier
from pandfog.xray.classifier import Classifier, ClassifierManifest
from pandfog.xray.radiograph import network_image
from pandfog_model.export.graph import classifier_graph, to_graph
from pandfog_model.networks.multi_decoder import MultiDecoder
from pandfog_model.networks.squeezenet import SqueezeNet
from pandfog_model.recipe import ClassifierRecipe
from pandfog_model.training.checkpoint import Run, pack
from pandfog_model.training.devices import replicated
from pandfog_model.training.learner import SHARED, Learner
from pandfog_model.training.weights import pack_weights

OPACITY_SLICE = 7
"""The index of a slice with opacities, within the phantom's middle slab."""


def export(
    run: Run, learner: Learner, *, licence: str, remarks: dict[str, Any] | None = None
) -> Archive[Any]:
    """Pack the pooled network as a bundle, and check that ONNX Runtime agrees with Flax.

    Args:
        run: The training run, which is recorded as the bundle's provenance.
        learner: The trained learner. Its shared parameters are rounded to float16 in place.
        licence: The licence to state in the bundle's manifest.
        remarks: Further entries for the provenance.

    Returns:
        A `Bundle` for a CT recipe, or a `Classifier` for an X-ray recipe.
    """
    # Round as `pack_weights` does, so that the graph and the Flax weights are one network.
    shared = learner.state[SHARED]
    shared["parameters"] = replicated(
        jax.tree.map(
            lambda p: np.asarray(p).astype(np.float16).astype(np.float32), shared["parameters"]
        )
    )
    network, recipe = learner.network(), run.recipe
    provenance = run.model_dump(mode="json", exclude={"format_version"}) | {
        "pandfog": version("pandfog")
    }
    about: dict[str, Any] = {
        "name": recipe.name,
        "licence": licence,
        "provenance": provenance | (remarks or {}),
    }

    def members(graph: onnx.ModelProto, known_answer: dict[str, Any]) -> dict[str, bytes]:
        return {
            GRAPH: graph.SerializeToString(),
            KNOWN_ANSWER: pack(known_answer, compressed=True),
            WEIGHTS: pack_weights(learner),
        }

    if isinstance(recipe, ClassifierRecipe):
        side = recipe.network.side
        parts = members(classifier_graph(network, side), _known_probabilities(network, side))
        packed = Classifier.pack(ClassifierManifest(side=side, **about), parts)
        classifier.check_known_answer(packed)
        return packed
    settings = recipe.preprocessing
    parts = members(to_graph(network, settings), _known_answer(network, settings))
    bundle = Bundle.pack(Manifest(preprocessing=settings, **about), parts)
    check_known_answer(bundle)
    return bundle


def _known_probabilities(network: SqueezeNet, side: int) -> dict[str, Any]:
    """Return a random image and Flax's probabilities for it, to check runtimes against."""
    grey = np.random.default_rng(0).integers(256, size=(side, side), dtype=np.uint8)
    with jax.default_matmul_precision("highest"):
        logits = nnx.jit(SqueezeNet.__call__)(network, jax.numpy.asarray(network_image(grey)[None]))
    return {"grey": grey, "probabilities": np.asarray(jax.nn.softmax(logits[0]))}


def _known_answer(network: MultiDecoder, settings: Preprocessing) -> dict[str, Any]:
    """Return a slab of the phantom and Flax's labels for it, to check runtimes against."""
    slabs = list(prepare(Volume.from_array(*chest_phantom(slices=48)), settings).slabs())
    through_opacities = slabs[len(slabs) // 2]
    slab = Slab(
        through_opacities.slices[OPACITY_SLICE:][: 1 + 2 * through_opacities.context],
        through_opacities.context,
    )
    images = jax.numpy.asarray(network_input(slab.slices, 0, slab.context).transpose(1, 2, 0)[None])
    with jax.default_matmul_precision("highest"):  # a GPU would round to ten bits
        logits = np.asarray(nnx.jit(MultiDecoder.__call__)(network, images))
    labels = decide(logits[0].transpose(2, 0, 1))
    return {"slices": slab.slices, "context": slab.context, "labels": labels[None]}
