"""Exports a checkpoint as a model bundle."""

from typing import Any

import jax
import numpy as np
import onnx
from flax import nnx

from pandfog import NO_LICENCE
from pandfog.errors import SettingsError
from pandfog.image.segments import EFFUSIONS, STANDARD_SEGMENTS
from pandfog.inference import fissures
from pandfog.inference.bundle import (
    ANATOMY_NETWORK,
    CHEST_NETWORKS,
    GRAPH,
    KNOWN_ANSWER,
    LOBE_NETWORK,
    SECOND_OPINION,
    WEIGHTS,
    AnatomyManifest,
    Archive,
    Bundle,
    ChestNetwork,
    LobeManifest,
    Manifest,
    NetworkManifest,
    load_bundle,
)
from pandfog.inference.channels import GUIDED_CHANNELS, decide
from pandfog.inference.preprocessing import Preprocessing, network_input
from pandfog.inference.runtime import check_every_network
from pandfog.phantom import chest_phantom
from pandfog.process.release import release
from pandfog.xray import classifier
from pandfog.xray.classifier import Classifier, ClassifierManifest
from pandfog.xray.radiograph import network_image
from pandfog_model.export.graph import anatomy_graph, classifier_graph, lobe_graph, to_graph
from pandfog_model.export.wrap import known_slab
from pandfog_model.networks.anatomy import AnatomyNetwork
from pandfog_model.networks.lobes import LobeNetwork
from pandfog_model.networks.multi_decoder import MultiDecoder
from pandfog_model.networks.squeezenet import SqueezeNet
from pandfog_model.recipe import ClassifierRecipe, LobeRecipe
from pandfog_model.training.checkpoint import Run, pack
from pandfog_model.training.devices import replicated
from pandfog_model.training.learner import SHARED, Learner
from pandfog_model.training.weights import pack_weights

MAIN_FILES = (GRAPH, KNOWN_ANSWER, WEIGHTS)
GUIDED_SEGMENTS = (*STANDARD_SEGMENTS, *EFFUSIONS)
GUIDED = {"guided": True, "channels": GUIDED_CHANNELS, "segments": GUIDED_SEGMENTS}


def export(
    run: Run,
    learner: Learner,
    *,
    licence: str = NO_LICENCE,
    remarks: dict[str, Any] | None = None,
    partner: Bundle | None = None,
    spread: float | None = None,
    dice: float | None = None,
) -> Archive[Any]:
    """Pack the pooled network as a bundle, and check that ONNX Runtime agrees with Flax.

    Args:
        run: The training run, which is recorded as the bundle's provenance.
        learner: The trained learner. Its shared parameters are rounded to float16 in place.
        licence: The licence to state in the bundle. That of the run's starting model is kept.
        remarks: Further entries for the provenance.
        partner: The bundle that gives the other two of the three CT networks. The default is the
            shipped one. If the run trained an unguided network on from another, the partner's
            guided network also becomes its second opinion.
        spread: The calibrated error of a lesion network, from which reports give a range.
        dice: The measured Dice of a lobe network, which reports state.

    Returns:
        A `Bundle` for a CT recipe, or a `Classifier` for an X-ray recipe.
    """
    task = None if isinstance(run.recipe, ClassifierRecipe) else run.recipe.network.task
    if (spread is not None and task != "lesions") or (dice is not None and task != "lobes"):
        raise SettingsError(
            "--spread is for a lesion network, and --dice for a lobe network", "Leave it out."
        )
    # Round as `pack_weights` does, so that the graph and the Flax weights are one network.
    shared = learner.state[SHARED]
    shared["parameters"] = replicated(
        jax.tree.map(
            lambda p: np.asarray(p).astype(np.float16).astype(np.float32), shared["parameters"]
        )
    )
    network, recipe, weights = learner.network(), run.recipe, pack_weights(learner)
    provenance = run.model_dump(mode="json", exclude={"format_version", "licence"})
    provenance |= {"pandfog": release(), **(remarks or {})}
    about: dict[str, Any] = {
        "licence": derived_licence(licence, run.licence),
        "provenance": provenance,
    }
    if isinstance(recipe, ClassifierRecipe):
        side = recipe.network.side
        parts = classifier_graph(network, side), _known_probabilities(network, side), weights
        manifest = ClassifierManifest(name=recipe.name, side=side, **about)
        packed = Classifier.pack(manifest, _members(MAIN_FILES, *parts))
        classifier.check_known_answer(packed)
        return packed
    partner = partner or load_bundle()
    fields, members = (
        dict(partner.manifest),
        {name: partner.member(name) for name in partner.names()},
    )
    trained: ChestNetwork | None
    if isinstance(recipe, LobeRecipe):
        trained, fields[LOBE_NETWORK.key] = LOBE_NETWORK, LobeManifest(dice=dice, **about)
        parts = lobe_graph(network), _known_lobes(network), weights
    elif recipe.network.task == "anatomy":
        trained, settings = ANATOMY_NETWORK, recipe.preprocessing
        fields[trained.key] = AnatomyManifest(preprocessing=settings, **about)
        parts = anatomy_graph(network, settings), _known_anatomy(network, settings), weights
    else:
        trained, settings = None, recipe.preprocessing
        fields = about | {"name": recipe.name, "preprocessing": settings, "spread": spread}
        fields |= GUIDED if network.guide else {"skips_slices": True}
        members.pop(SECOND_OPINION, None)
        # A network from random weights stands alone, so that its scores are its own.
        if run.started_from and not network.guide and (second := _guided_of(partner, settings)):
            fields["second_opinion"] = NetworkManifest(**dict(second.manifest))
            members[SECOND_OPINION] = second.content
        known = _known_answer(network, settings)
        parts = to_graph(network, settings), known, weights
    members |= _members(trained.files if trained else MAIN_FILES, *parts)
    for other in CHEST_NETWORKS:
        if other != trained:
            fields[other.key] = partner.about(other)
            members |= {name: partner.owner_of(other).member(name) for name in other.files}
    bundle = Bundle.pack(Manifest(**fields | {"format_version": 2}), members)
    check_every_network(bundle)
    return bundle


def _guided_of(partner: Bundle, settings: Preprocessing) -> Bundle | None:
    """Return the partner's guided network, with only what serving needs, if it takes this grid."""
    guided = partner if partner.manifest.guided else partner.second_opinion
    if not guided or guided.manifest.preprocessing != settings:
        return None
    members = {name: guided.member(name) for name in (GRAPH, KNOWN_ANSWER)}
    return Bundle.pack(guided.manifest, members, compressed=True)


def derived_licence(stated: str, inherited: str) -> str:
    """The licence of weights that were trained on from others, whose terms still bind them."""
    if stated == NO_LICENCE:
        return inherited
    if inherited == NO_LICENCE or stated.endswith(inherited):
        return stated
    return f"{stated}; trained from weights under {inherited}"


def _members(
    names: tuple[str, ...], graph: onnx.ModelProto, known_answer: dict[str, Any], weights: bytes
) -> dict[str, bytes]:
    contents = graph.SerializeToString(), pack(known_answer, compressed=True), weights
    return dict(zip(names, contents, strict=True))


def _known_probabilities(network: SqueezeNet, side: int) -> dict[str, Any]:
    """Return a random image and Flax's probabilities for it, to check runtimes against."""
    grey = np.random.default_rng(0).integers(256, size=(side, side), dtype=np.uint8)
    with jax.default_matmul_precision("highest"):
        logits = nnx.jit(SqueezeNet.__call__)(network, jax.numpy.asarray(network_image(grey)[None]))
    return {"grey": grey, "probabilities": np.asarray(jax.nn.softmax(logits[0]))}


def _known_answer(network: MultiDecoder, settings: Preprocessing) -> dict[str, Any]:
    """Return a slab of the phantom and Flax's labels for it, to check runtimes against."""
    slab = known_slab(settings)
    slices, context = slab.slices, slab.context
    images = jax.numpy.asarray(network_input(slices, 0, context).transpose(1, 2, 0)[None])
    with jax.default_matmul_precision("highest"):  # a GPU would round to ten bits
        logits = np.asarray(nnx.jit(MultiDecoder.__call__)(network, images))
    tables = (GUIDED_CHANNELS, GUIDED_SEGMENTS) if network.guide else ()
    labels = decide(logits[0].transpose(2, 0, 1), *tables)
    return {"slices": slices, "context": context, "labels": labels[None]}


def _known_anatomy(network: AnatomyNetwork, settings: Preprocessing) -> dict[str, Any]:
    """Return a small, coarse phantom and Flax's logits for it, to check runtimes against."""
    side = settings.side_multiple
    voxels, _ = chest_phantom(slices=side, side=2 * side)
    cube = settings.to_grey(voxels.T)[..., None] / np.float32(255)
    with jax.default_matmul_precision("highest"):
        logits, _ = nnx.jit(AnatomyNetwork.__call__)(network, jax.numpy.asarray(cube[None]))
    return {"cube": cube, "logits": np.asarray(logits[0], np.float16)}


def _known_lobes(network: LobeNetwork) -> dict[str, Any]:
    """Return two blocks in place of lungs and Flax's logits for them, to check runtimes against."""
    right = np.zeros(fissures.SHAPE, np.float32)
    right[2:-2, 2:-2, 2:20] = 1
    cube = fissures.network_input(right, right[..., ::-1])[:16, :16]
    with jax.default_matmul_precision("highest"):
        logits = nnx.jit(LobeNetwork.__call__)(network, jax.numpy.asarray(cube[None]))
    return {"cube": cube, "logits": np.asarray(logits[0], np.float16)}
