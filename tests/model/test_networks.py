import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import save_file

import timm_features
from builders.scans import GUIDED_MODEL
from pandfog.errors import TrainingError
from pandfog.image.volume import Volume
from pandfog.inference import runtime as inference
from pandfog.inference.bundle import GRAPH, SECOND_OPINION, load_bundle
from pandfog.inference.slab import Slab
from pandfog.phantom import chest_phantom
from pandfog.pipeline import prepare
from pandfog.storage.slab_store import METADATA_KEY, chunk_key, label_slab, write_slabs
from pandfog_model.export.bundle import export
from pandfog_model.networks.compact import CompactEncoder
from pandfog_model.networks.efficientnet import EfficientNetB0
from pandfog_model.networks.gates import GATES
from pandfog_model.networks.imagenet import load_imagenet
from pandfog_model.networks.layers import ConvNorm
from pandfog_model.networks.multi_decoder import log_odds
from pandfog_model.recipe import load_recipe, recipe_of
from pandfog_model.training import losses
from pandfog_model.training.checkpoint import Run
from pandfog_model.training.weights import start_from
from support import missing

pytestmark = pytest.mark.slow
RNG = np.random.default_rng(0)


def run_of(recipe, sites=()):
    return Run(
        recipe=recipe,
        patients_by_site=dict.fromkeys(sites, 1),
        data_sha256="",
        started_from=None,
        teacher=None,
    )


def assert_graph_matches(network, bundle, shape):
    slices = RNG.integers(256, size=(3, *shape), dtype="u1")
    guide = RNG.integers(30, 256, size=(1, 2, shape[0] // 4, shape[1] // 4), dtype="u1")
    inputs = (x.transpose(0, 2, 3, 1) / np.float32(255) for x in (slices[None], guide))
    flax = nnx.jit(type(network).__call__)(network, *inputs)[0].transpose(2, 0, 1)
    (served,) = inference.slab_logits(Slab(slices, 1, guide), bundle)
    np.testing.assert_allclose(served, flax, atol=5e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["resnext50", "efficientnet-b0"])
def test_a_large_network_matches_timm_and_its_bundle_serves(name, tmp_path):
    recipe = load_recipe(name, ["preprocessing.side=64", "training.site_share=0,0"])
    try:
        learner = run_of(recipe).new_learner(pretrained=True)
    except TrainingError:
        missing("the Hugging Face Hub")
    network, stored = learner.network(), np.load(timm_features.STORED)
    for level, ours in enumerate(
        nnx.jit(lambda encoder, x: encoder(x))(network.encoder, timm_features.image())
    ):
        theirs = stored[f"{recipe.network.pretrained}/{level}"]
        np.testing.assert_allclose(
            ours.ravel()[:: timm_features.EVERY], theirs, atol=1e-4, rtol=1e-4
        )
    bundle = export(run_of(recipe), learner, licence="none")
    assert_graph_matches(learner.network(), bundle, (64, 64))
    prepared = prepare(Volume.from_array(*chest_phantom(slices=8)), bundle)
    write_slabs(tmp_path, prepared.slabs(), prepared.grid.shape[0])
    result, _ = label_slab(
        *((tmp_path / key).read_bytes() for key in (METADATA_KEY, chunk_key(0))),
        "0" * 32,
        0,
        bundle,
        by="w",
    )
    np.testing.assert_array_equal(
        result.labels((8, 64, 64), bundle.manifest.label_count),
        inference.infer_slab(next(prepared.slabs()), bundle),
    )


def test_weights_that_are_not_the_encoders_are_refused(tmp_path):
    save_file(
        {"conv_stem.weight": np.zeros((8, 3, 3, 3), "f4")}, path := tmp_path / "other.safetensors"
    )
    with pytest.raises(TrainingError, match=r"conv_stem\.weight does not fit"):
        load_imagenet(EfficientNetB0(rngs=nnx.Rngs(0)), str(path))
    path.write_bytes(b"cut")
    with pytest.raises(TrainingError, match="can't be had"):
        load_imagenet(CompactEncoder((4, 4), rngs=nnx.Rngs(0)), str(path))


@pytest.mark.parametrize(
    ("channels", "groups", "size", "stride"),
    [(256, 32, 3, 2), (128, 32, 3, 1), (12, 12, 5, 2), (12, 12, 3, 1)],
)
def test_a_regrouped_convolution_is_the_grouped_one(channels, groups, size, stride):
    layer, x = (
        ConvNorm(channels, channels, size=size, stride=stride, groups=groups, rngs=nnx.Rngs(0)),
        RNG.random((1, 8, 6, channels), "f4"),
    )
    apply, results = nnx.jit(ConvNorm.__call__), []
    for regrouped in (False, True):
        layer.eval(regrouped=regrouped)
        results.append(apply(layer, x))
    np.testing.assert_allclose(*results, atol=1e-5)


@pytest.mark.parametrize(("size", "stride"), [(4, 2), (3, 2), (3, 1), (1, 1)])
def test_a_3d_convolution_by_slices_is_the_3d_one(size, stride):
    layer = ConvNorm(3, 5, size=size, stride=stride, axes=3, rngs=nnx.Rngs(0))
    x, results = RNG.random((2, 6, 8, 4, 3), "f4"), []
    for regrouped in (False, True):
        layer.eval(regrouped=regrouped)
        results.append(nnx.jit(ConvNorm.__call__)(layer, x))
    np.testing.assert_allclose(*results, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "varies"),
    [("sse", (1, 4, 4, 1)), ("cse", (1, 1, 1, 8)), ("scse", (1, 4, 4, 8)), ("rr", (1, 4, 4, 8))],
)
def test_a_gate_starts_open_and_can_learn(name, varies):
    def factors(gate):
        return (out := gate(RNG.random((1, 4, 4, 8), "f4"))).sum(), out

    gradients, out = nnx.jit(nnx.grad(factors, has_aux=True))(GATES[name](8, nnx.Rngs(0)))
    np.testing.assert_array_equal(out, np.ones(varies, "f4"), strict=True)
    assert any(np.any(leaf) for leaf in jax.tree.leaves(gradients))


def test_four_classes_are_served_as_the_same_odds():
    scores = RNG.normal(size=(50, 4)).astype("f4")
    _, clear, ground_glass, consolidation = np.asarray(jax.nn.softmax(scores)).T
    lesion = ground_glass + consolidation
    np.testing.assert_allclose(
        jax.nn.sigmoid(log_odds(scores)).T,
        [clear + lesion, lesion, consolidation / lesion],
        atol=1e-5,
    )


@pytest.mark.parametrize("path", ["shipped", GUIDED_MODEL], ids=["shipped", "guided"])
def test_a_graph_matches_the_flax_weights_beside_it_and_every_site_starts_from_them(path):
    bundle = load_bundle(path)
    recipe = recipe_of(bundle).trained(site_share=(1, 0))
    learner = run_of(recipe, ["new/site"]).new_learner()
    start_from(bundle, learner, recipe)
    assert_graph_matches(learner.network(), bundle, (96, 160))

    @nnx.jit
    def gated_and_ancillary(network, images):
        scores, gates = network.ancillary(features := network.encode(images, None))
        return network.decoder(features, gates)[0], scores, network(images)

    *at_site, plain = gated_and_ancillary(
        learner.network("new/site"), RNG.random((1, 64, 64, 3), "f4")
    )
    np.testing.assert_allclose(at_site, [plain, plain], atol=1e-3)


def test_only_a_network_that_was_trained_on_keeps_the_second_opinion():
    shipped = load_bundle()
    run = run_of(recipe := recipe_of(shipped).pooled())
    start_from(shipped, learner := run.new_learner(), recipe)
    fresh = export(run, learner)
    assert (fresh.second_opinion, SECOND_OPINION in fresh.names()) == (None, False)
    tuned = run.model_copy(update={"started_from": shipped.sha256})
    second = export(tuned, learner, partner=load_bundle(GUIDED_MODEL)).second_opinion
    assert second.member(GRAPH) == shipped.second_opinion.member(GRAPH)


@pytest.mark.parametrize(
    "loss", [losses.dice_and_entropy_loss, losses.dice_loss, losses.interaction_loss]
)
def test_a_missing_label_gives_no_gradient(loss):
    logits, known = (
        RNG.normal(size=(2, 32, 32, 3)).astype("f4"),
        (RNG.random((2, 32, 32, 3)) > 0.5).astype("f4"),
    )
    targets = (RNG.random(logits.shape) > 0.5).astype("f4")
    total = jax.jit(lambda *arrays: loss(*arrays).mean())
    gradient = np.asarray(jax.grad(total)(logits, targets, known))
    assert not gradient[known == 0].any()
    assert gradient[known == 1].all()
    assert 0 <= total(40 * targets - 20, targets, known) < 1e-3 < total(logits, targets, known)


@pytest.mark.parametrize("shape", [(2, 6, 5, 4), (2, 3, 6, 5, 3)])
def test_the_loss_and_its_gradient_are_those_of_the_formula(shape):
    rng, pixels = np.random.default_rng(0), tuple(range(len(shape) - 1))
    logits = rng.choice(np.array([-200, -3, -0.5, 0, 1, 200], "f4"), shape)
    targets, known = rng.random((2, *shape), "f4")

    def formula(logits, targets, known):
        def total(values):
            return (values * known).sum(pixels)

        p, smooth = jax.nn.sigmoid(logits), losses.SMOOTHING_PIXELS
        entropy = total(optax.sigmoid_binary_cross_entropy(logits, targets)) / (total(1) + smooth)
        return entropy + 1 - (2 * total(p * targets) + smooth) / (total(p + targets) + smooth)

    def value_and_gradient(loss):
        weights = np.arange(1, shape[-1] + 1)
        return jax.jit(jax.value_and_grad(lambda x: loss(x, targets, known) @ weights))(logits)

    ours, wanted = map(value_and_gradient, (losses.dice_and_entropy_loss, formula))
    for found, expected in zip(ours, wanted, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    ("targets", "known", "allowed"),
    [
        ((0, 0, 0), (1, 1, 0), 1),
        ((0, 0, 0), (0, 1, 0), 2),
        ((1, 1, 0), (1, 1, 0), 2),
        ((1, 1, 1), (1, 1, 1), 1),
        ((1, 0, 0), (1, 0, 0), 3),
        ((0, 0, 0), (0, 0, 0), 4),
    ],
)
def test_the_categorical_loss_allows_what_the_labels_leave_open(targets, known, allowed):
    loss = losses.categorical_loss(
        jnp.zeros((1, 1, 1, 4)), *(jnp.array([[[v]]], float) for v in (targets, known))
    )
    assert loss == pytest.approx(np.log(4 / allowed), abs=1e-6)
