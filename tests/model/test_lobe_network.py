import json

import numpy as np
import pytest

from builders.scans import write_nifti
from pandfog.errors import SettingsError
from pandfog.inference.bundle import ANATOMY_NETWORK, GRAPH, LOBE_NETWORK, load_bundle
from pandfog_model.lobes.batches import LobeSampler, load_shape
from pandfog_model.lobes.manifest import read_lobe_rows
from pandfog_model.recipe import load_recipe
from support import cli, shared


@pytest.fixture
def lobe_manifest(tmp_path, phantom, phantom_result, phantom_nifti):
    write_nifti(tmp_path / "lobes.nii", phantom_result.lobes, phantom[1])
    rows = [f"north,{split},{split},,lobes.nii" for split in ("train", "val", "test")]
    lines = ["source,patient,split,image,lobes", *rows, f"north,ct,test,{phantom_nifti},lobes.nii"]
    (tmp_path / "manifest.csv").write_text("\n".join(lines))
    return tmp_path / "manifest.csv"


def test_an_example_depends_only_on_its_step_and_place(lobe_manifest):
    shapes = [load_shape(read_lobe_rows(lobe_manifest)[0])]
    sampler = LobeSampler(shapes, load_recipe("lobes").training)
    whole, part, later = sampler.draw(0), sampler.draw(0, range(2, 4)), sampler.draw(1)
    np.testing.assert_array_equal(whole[None].targets[2:], part[None].targets)
    assert (whole[None].images != later[None].images).any()
    np.testing.assert_allclose(whole[None].known[..., 1:], whole[None].images[..., :2])


def test_a_mask_without_all_five_lobes_is_refused(lobe_manifest, phantom, phantom_result):
    write_nifti(lobe_manifest.with_name("lobes.nii"), phantom_result.lungs, phantom[1])
    with pytest.raises(SettingsError, match=r"line 2: .* lacks the right lower lobe"):
        read_lobe_rows(lobe_manifest)[0].load()


@pytest.mark.slow
def test_the_lobe_network_goes_through_the_same_commands(lobe_manifest, tmp_path):
    small = "--steps=2", "--set=training.batch=1", "--set=training.learning_rate=1e-6"
    cli("train", lobe_manifest, "-o", tmp_path / "run", "--from=shipped", *small)
    cli("export", tmp_path / "run", "-o", model := tmp_path / "model.zip", "--dice=80")
    ours, shipped = load_bundle(model), load_bundle()
    members = GRAPH, ANATOMY_NETWORK.graph, LOBE_NETWORK.graph
    assert [ours.member(name) == shipped.member(name) for name in members] == [True, True, False]
    assert (ours.lobe_dice, ours.licence) == (80, shipped.licence)
    summary = json.loads(cli("evaluate", lobe_manifest, "--model", model, "--json").stdout)[
        "summary"
    ]
    assert {group["from"]: group["mean_dice"] > 90 for group in summary} == dict.fromkeys(
        ("shape", "scan"), True
    )


@pytest.fixture(scope="module")
def dice():
    printed = cli("evaluate", shared("lobes/manifest.csv"), "--json").stdout
    return {group["from"]: group["mean_dice"] for group in json.loads(printed)["summary"]}


@pytest.mark.slow
@pytest.mark.xdist_group("lobes")
def test_the_shipped_lobes_are_as_close_as_reports_say(dice):
    """Raise these with a better network. Never lower them."""
    assert dice["shape"] >= load_bundle().lobe_dice >= 92.5
    assert dice["scan"] >= 92


@pytest.mark.slow
@pytest.mark.xdist_group("lobes")
@pytest.mark.xfail(strict=True, raises=AssertionError, reason="the present network reaches 92.6")
def test_the_lobes_of_the_test_shapes_reach_their_target(dice):
    assert dice["shape"] >= 93
