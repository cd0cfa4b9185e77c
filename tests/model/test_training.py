import json

import jax
import numpy as np
import pytest

import pandfog
from pandfog import inference
from pandfog.bundle import load_bundle
from pandfog.errors import TrainingError
from pandfog_model import train as train_module
from pandfog_model.checkpoint import Run, flatten, load_checkpoint
from pandfog_model.data import Sampler, TrainingScan
from pandfog_model.evaluate import score
from pandfog_model.export import export
from pandfog_model.losses import interaction_loss, segmentation_loss
from pandfog_model.manifest import read_manifest
from pandfog_model.network import site_key
from pandfog_model.recipe import Recipe, load_recipe
from pandfog_model.step import Learner
from pandfog_model.train import train
from pandfog_model.weights import start_from
from support import cli, shared


@pytest.fixture(scope="module", autouse=True)
def _compile_once(tmp_path_factory):
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))


@pytest.fixture(scope="module")
def run_folder(manifest, recipe, tmp_path_factory):
    train(manifest, recipe, folder := tmp_path_factory.mktemp("run"))
    return folder


def assert_graph_matches(network, bundle, shapes):
    network.eval()
    for shape in shapes:
        image = np.random.default_rng(0).random((3, *shape), dtype=np.float32)
        flax = jax.jit(lambda x: network(x))(image.transpose(1, 2, 0)[None])[0].transpose(2, 0, 1)
        np.testing.assert_allclose(inference.run_network(image, bundle), flax, atol=2e-3, rtol=1e-4)


def test_an_exported_run_matches_flax_at_any_size_and_has_learnt(run_folder, manifest):
    run, learner = load_checkpoint(run_folder)
    bundle = export(run, learner, licence="none")
    assert_graph_matches(learner.network(), bundle, [(32, 48), (100, 60)])
    assert score(read_manifest(manifest, "test")[0], bundle).lung.dice > 80


def test_the_shipped_graph_matches_the_flax_weights_beside_it_and_every_site_starts_from_them():
    bundle = load_bundle()
    recipe = Recipe(**bundle.manifest.provenance["recipe"])
    assert recipe == load_recipe("compact-finish")
    learner = Run(recipe=recipe, patients_by_site={"new/site": 1}, data_sha256="", started_from=None).new_learner()
    start_from(bundle, learner, recipe)
    assert_graph_matches(network := learner.network(), bundle, [(96, 160)])
    images = np.random.default_rng(0).random((1, 64, 64, 3), dtype=np.float32)
    pooled, (gated, ancillary) = jax.jit(lambda x: (network(x), network.at_site(x, site_key("new/site"))))(images)
    np.testing.assert_allclose([gated, ancillary], [pooled, pooled], atol=1e-3)


def test_training_sees_exactly_what_serving_feeds_the_network(manifest, monkeypatch):
    bundle, row, fed = load_bundle(), read_manifest(manifest, "train")[0], set()
    inference.check_known_answer(bundle)
    run_network = inference.run_network
    monkeypatch.setattr(inference, "run_network", lambda image, b: fed.add(image.tobytes()) or run_network(image, b))
    pandfog.segment(row.image)
    scan = TrainingScan.load(row, bundle.manifest.preprocessing)
    assert {scan.image(index).transpose(2, 0, 1).tobytes() for index in range(20)} == fed


def test_an_interrupted_run_resumes_to_the_same_weights(manifest, recipe, run_folder, tmp_path, monkeypatch):
    def interrupt(step, loss):
        if step == 5:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(train_module, "CHECKPOINT_EVERY_S", 0)
        with pytest.raises(KeyboardInterrupt):
            train(manifest, recipe, tmp_path, on_step=interrupt)
    steps = []
    train(manifest, recipe, tmp_path, on_step=lambda step, loss: steps.append(step))
    assert steps == list(range(6, 121))
    np.testing.assert_equal(*(flatten(load_checkpoint(folder)[1].state) for folder in (tmp_path, run_folder)))
    with pytest.raises(TrainingError, match="another recipe"):
        train(manifest, recipe.with_steps(7), tmp_path)


def test_a_loss_that_is_not_a_number_stops_the_run_and_keeps_the_checkpoint(manifest, recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(Learner, "step", lambda *_: float("nan"))
    with pytest.raises(TrainingError, match="nan"):
        train(manifest, recipe, tmp_path)
    assert load_checkpoint(tmp_path)[0].step == 0


def test_a_sites_step_moves_its_own_parts_and_no_other_sites(manifest, recipe, run_folder):
    _, learner = load_checkpoint(run_folder)
    sampler = Sampler(
        [TrainingScan.load(row, recipe.preprocessing) for row in read_manifest(manifest, "train")], recipe
    )
    before = {name: array.copy() for name, array in flatten(learner.state["parameters"]).items()}
    learner.step(50, "north", sampler.draw(0)[1])
    moved = {name for name, array in flatten(learner.state["parameters"]).items() if (array != before[name]).any()}
    assert moved == {name for name in before if name.startswith(("shared/", "site:north/"))}
    assert any("squeeze" in name for name in moved)


@pytest.mark.parametrize("loss", [segmentation_loss, interaction_loss])
def test_a_missing_label_gives_no_gradient(loss):
    rng = np.random.default_rng(0)
    logits, known = rng.normal(size=(2, 32, 32, 3)).astype("f4"), (rng.random((2, 32, 32, 3)) > 0.5).astype(float)
    targets = (rng.random(logits.shape) > 0.5).astype("f4")
    gradient = np.asarray(jax.grad(loss)(logits, targets, known))
    assert not gradient[known == 0].any()
    assert gradient[known == 1].all()
    assert 0 <= loss(40 * targets - 20, targets, known) < 1e-3 < loss(logits, targets, known)


def test_the_shipped_model_meets_its_targets_on_the_test_volumes():
    summary = json.loads(cli("evaluate", shared("ct/manifest.csv"), "--json").stdout)["summary"][-1]
    assert (summary["group"], summary["scans"]) == ("all volumes", 4)
    assert summary["lesion_dice"] >= 68
    assert summary["lung_dice"] >= 97
