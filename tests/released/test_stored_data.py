"""What users stored with release 0.1.0 opens whole.

That release's own code writes it, taken from the git history.
"""

import json
import os
import shutil
import sys
import tarfile
from functools import partial
from pathlib import Path

import numpy as np
import pydicom
import pytest

import pandfog
from builders.scans import save
from builders.web_gateway import OWN_PAGE, PASSWORD, WebGateway, statuses
from manual import ROOT
from pandfog.errors import TrainingError
from pandfog.inference.bundle import load_bundle
from pandfog.results.report import read_report
from pandfog_edge.ingest.intake import take_in
from pandfog_model.federation.coordinator import Coordinator
from pandfog_model.federation.plan import Plan
from pandfog_model.recipe import load_recipe
from pandfog_model.training.checkpoint import stored_run
from peers import ended
from support import cli, contents, missing, program, run, saved_masks

RELEASE = "152ae2c"
PACKAGES = (".", "cli", "edge_agent", "functions", "infra", "model", "benchmarks")
BEGIN_A_FEDERATION = """
import pathlib, sys
from pandfog.bundle import load_bundle
from pandfog_model.federation.coordinator import Coordinator
from pandfog_model.federation.plan import Plan
from pandfog_model.recipe import load_recipe
start = load_bundle()
plan = Plan(recipe=load_recipe("fine-tune", start=start), rounds=3, started_from=start.sha256)
Coordinator(plan, pathlib.Path(sys.argv[1]), start, timeout_s=1)
"""
STOP_AFTER_A_STEP = """
import runpy, sys
from pandfog_model import train
train.train.__kwdefaults__.update(checkpoint_every_s=0, on_checkpoint=sys.exit)
runpy.run_module("pandfog_cli", run_name="__main__")
"""

pytestmark = pytest.mark.xdist_group("released")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Runs Python with the released code in place of today's."""
    folder = tmp_path_factory.mktemp("released")
    if run(
        program("git"), "archive", "-o", folder / "code.tar", RELEASE, cwd=ROOT, check=False
    ).returncode:
        missing(f"the commit {RELEASE} in the git history")
    with tarfile.open(folder / "code.tar") as archive:
        archive.extractall(folder)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(str(folder / package) for package in PACKAGES)
    }
    python = partial(run, sys.executable, "-P", env=environment)
    python.model = folder / "pandfog/assets/compact.zip"
    return python


@pytest.mark.slow
def test_its_bundle_gives_the_figures_that_it_gave(released, chest, tmp_path):
    released("-m", "pandfog_cli", "segment", chest, "-o", tmp_path)
    then, now = read_report(tmp_path), pandfog.segment(chest, model=released.model).report
    for side, figures in then.lungs:
        ours = getattr(now.lungs, side)
        assert ours.volume_ml == pytest.approx(figures.volume_ml, rel=0.005)
        assert ours.involved_percent == pytest.approx(figures.involved_percent, abs=0.2)
        assert ours.effusion_ml is None
    unscored = now.severity.model_copy(update={"ct_score": None})  # The release had no lobes.
    assert (unscored, now.not_assessed) == (then.severity, then.not_assessed)


@pytest.mark.slow
def test_its_unfinished_run_resumes_by_the_same_command_and_exports(released, manifest, tmp_path):
    command = ["train", manifest, "-o", tmp_path, "--from=shipped", "--steps=3"]
    command += ["--set=training.crop=32", "--set=training.batch=2"]
    released("-c", STOP_AFTER_A_STEP, *command, check=False)
    assert (stored_run(tmp_path).format_version, stored_run(tmp_path).step) == (2, 1)
    assert "another recipe" in cli(*command, "--steps=4", check=False).stderr
    cli(*command)
    assert stored_run(tmp_path).step == 3
    cli("export", tmp_path, "-o", tmp_path / "model.zip")
    scores = cli("evaluate", manifest, "--model", tmp_path / "model.zip", "--json").stdout
    assert json.loads(scores)["scans"][0]["lung_dice"] > 80


@pytest.mark.slow
def test_its_federation_is_taken_up_by_the_same_command(released, tmp_path):
    released("-c", BEGIN_A_FEDERATION, tmp_path)
    shipped = load_bundle()
    plan = Plan(
        recipe=load_recipe("fine-tune", start=shipped), rounds=3, started_from=shipped.sha256
    )
    ledger = Coordinator(plan, tmp_path, shipped, timeout_s=1).ledger
    assert ledger.history.plan.started_from == load_bundle(released.model).sha256
    with pytest.raises(TrainingError, match="another recipe"):
        Coordinator(plan.model_copy(update={"rounds": 4}), tmp_path, shipped, timeout_s=1)


@pytest.mark.slow
def test_a_gateways_data_folder_opens_whole(released, phantom, tmp_path):
    (tmp_path / "inbox").mkdir()
    (tmp_path / "pandfog.toml").write_text(
        '[gateway]\nwatch = "inbox"\nquiet_s = 0.1\nmin_free_gb = 0'
    )
    stored = json.loads(released(Path(__file__).with_name("write_data.py"), tmp_path).stdout)
    old, copies = stored["jobs"], contents(tmp_path / "pandfog-data" / "results")
    assert [old[name]["state"] for name in ("computing", "received", "receiving")] == [
        "computing",
        "received",
        "receiving",
    ]
    ids = {name: status["job"] for name, status in old.items()}

    with WebGateway(tmp_path, watch="inbox") as gateway:
        client, data = gateway.stranger(), gateway.data
        assert client.get("/jobs", headers={"authorization": "Bearer a token"}).status_code == 200
        login = gateway.stranger(headers=OWN_PAGE).post(
            "/login", json={"name": "ana", "password": PASSWORD}
        )
        assert login.json()["scopes"] == ["read", "admin"]
        token = client.post(
            "/oauth/token",
            data={"grant_type": "client_credentials"},
            auth=("ris", stored["secret"]),
        )
        client.headers["authorization"] = f"Bearer {token.json()['access_token']}"
        assert client.get("/audit", params={"subject": ids["first"]}).json()[-1]["who"] == "ana"

        jobs = {job.id: job for job in ended(data, len(old))}
        assert set(jobs) == set(ids.values())
        for name in ("watched", "first", "refused", "sent", "redo"):
            now = client.get(f"/jobs/{ids[name]}").json()
            assert not (now["finding"] and now["finding"].pop("needs_review"))
            assert {key: now[key] for key in old[name]} == old[name]
        for name, job in ids.items():
            if name != "refused":
                # A job keeps the model that it began with, and a finished one keeps its files.
                folder = data.delivered_copy(jobs[job])
                model = data.models / f"{read_report(folder).model.sha256}.zip"
                again = pandfog.segment(pandfog.Volume.from_array(*phantom), model=model)
                agreement = np.equal(saved_masks(folder), (again.lungs, again.lesions)).mean()
                assert agreement > 0.999 if old[name]["state"] == "done" else agreement == 1, name
                for part in ("view/coronal/80/image", "view/axial/20/overlay", "files/report.html"):
                    client.get(f"/jobs/{job}/{part}").raise_for_status()
        assert copies.items() <= contents(data.results).items()
        assert [job["job"] for job in client.get(f"/jobs/{ids['redo']}/trend").json()] == [
            ids["redo"],
            ids["computing"],
        ]
        assert client.post("/jobs/search", json={"text": "chest p2"}).json()["total"] == 1

        # Its jobs go on as any others do.
        third = statuses(client, client.post(f"/jobs/{ids['redo']}/redo").json()["job"])[-1]
        images = [pydicom.dcmread(path) for path in (tmp_path / "sent").iterdir()]
        for image in images:
            image.PatientID = "corrected"
        correction = take_in(data, save(tmp_path / "corrected", images))
        ended(data, len(old) + 2)
        assert data.journal.get(ids["sent"]).superseded_by == correction.id
        assert client.delete(f"/jobs/{third['job']}").status_code == 204
        assert not [
            path for name in ("first", "redo") for path in data.root.rglob(f"*{ids[name][:8]}*")
        ]


@pytest.mark.slow
def test_results_and_summaries_count_as_ours(
    released, phantom_series, phantom_nifti, phantom_result, tmp_path
):
    (tmp_path / "junk.txt").write_text("no scan")
    batch = "segment", phantom_series, phantom_nifti, "junk.txt", "-o", "out"
    assert "2 measured" in released("-m", "pandfog_cli", *batch, cwd=tmp_path, check=False).stdout
    assert not list(tmp_path.rglob(".*"))
    assert (
        "too small" in cli("compare", "out/series", "out/phantom", "-o", ".", cwd=tmp_path).stdout
    )
    assert (tmp_path / "comparison.html").read_text().count("<img") == 12
    shutil.copytree(tmp_path / "out", tmp_path / "again")
    printed = cli(*batch, "--model", released.model, cwd=tmp_path, check=False).stdout
    assert printed.count("Done before") == 2
    assert (
        "1 measured" in cli(*batch[:-1], "again", "--series", 2, cwd=tmp_path, check=False).stdout
    )
    for name in ("series", "phantom"):
        phantom_result.save(tmp_path / "out" / name)
        assert (
            json.loads((tmp_path / "out" / name / "report.json").read_text())["source"]["format"]
            == "array"
        )
