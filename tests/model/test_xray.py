import json
from dataclasses import replace

import pytest

import pandfog
from pandfog.errors import BundleError, SettingsError
from pandfog.inference.bundle import load_bundle
from pandfog_model.export.bundle import export
from pandfog_model.recipe import load_recipe
from pandfog_model.training.checkpoint import load_checkpoint
from pandfog_model.training.loop import train
from pandfog_model.xray.manifest import read_radiographs
from pandfog_model.xray.scores import per_class, source_alone
from support import cli

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("training")]


@pytest.fixture(scope="module")
def model(xray_manifest, xray_recipe, tmp_path_factory):
    train(xray_manifest, xray_recipe, folder := tmp_path_factory.mktemp("xray"))
    (folder / "model.zip").write_bytes(export(*load_checkpoint(folder), licence="none").content)
    return folder / "model.zip"


def test_classify_answers_for_each_picture_and_refuses_a_ct(model, xray_manifest, phantom_series):
    images = [xray_manifest.parent / f"{index}.png" for index in (75, 76, 77)]
    done = cli(
        "classify", *images, next(phantom_series.iterdir()), "--model", model, "--json", check=False
    )
    *answers, refused = json.loads(done.stdout)
    assert [max(a["probabilities"], key=a["probabilities"].get) for a in answers] == [
        "normal",
        "pneumonia",
        "covid",
    ]
    assert sum(answers[0]["probabilities"].values()) == pytest.approx(1)
    assert done.returncode == 1
    assert "is CT, not a radiograph" in refused["error"]


def test_a_bundle_of_the_other_kind_is_named_as_that(model, xray_manifest, phantom_nifti):
    with pytest.raises(BundleError, match="classifies X-rays, and one that outlines CT is needed"):
        pandfog.segment(phantom_nifti, model=model)
    with pytest.raises(BundleError, match="outlines CT, and one that classifies X-rays is needed"):
        pandfog.classify(xray_manifest.parent / "0.png", model="shipped")
    with pytest.raises(SettingsError, match="differ in kind"):
        load_recipe("squeezenet", start=load_bundle())


def test_each_class_is_measured_against_the_rest():
    measures = per_class([[866, 19, 0], [19, 575, 0], [17, 17, 66]])
    assert sum(m["sensitivity"] for m in measures.values()) / 3 == pytest.approx(86.9, abs=0.05)
    assert measures["covid"] == pytest.approx(
        {
            "sensitivity": 66,
            "specificity": 100,
            "accuracy": 97.85,
            "precision": 100,
            "f_score": 79.52,
        },
        abs=0.01,
    )


def test_the_source_alone_is_learnt_from_train_or_else_from_the_rows(xray_manifest):
    rows = read_radiographs(xray_manifest)
    assert source_alone(
        rows[75:], [replace(row, label="covid") for row in rows[:75]]
    ) == pytest.approx(100 / 3)
    assert source_alone([replace(row, source=row.label) for row in rows[75:]], rows[:75]) == 100
