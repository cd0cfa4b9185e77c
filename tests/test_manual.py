"""Every command in the manual is parsed by the real command line, and those that need no AWS
account or root are run.

`make demo`, `pip install`, the CDK and the commands across hospitals are run by their own tests.
"""

import json
import re
import shlex
import shutil
import sys
import tomllib

import pytest
import typer

from builders.scans import write_series
from builders.web_gateway import WebGateway
from labelled import XRAY_CHANGES
from manual import PAGES, block, blocks, follow
from pandfog.fog.settings import AgentSettings
from pandfog_cli.main import app
from support import program, run

XRAY = [f"--set={change}" for change in XRAY_CHANGES]
SMALL_CT = (
    "preprocessing.pixel_mm=4",
    "preprocessing.context_mm=15",
    "preprocessing.side_multiple=4",
    "network.widths=8,8",
)
CT = [
    f"--set={change}"
    for change in (*SMALL_CT, "training.batch=4", "training.crop=48", "training.site_share=0,0")
]


def commands():
    for page in PAGES:
        for script in blocks(page):
            yield from re.findall(
                r"(?:^|&& )pandfog ((?:(?!&&)[^#|>\n])+)", script.replace("\\\n", ""), re.MULTILINE
            )


@pytest.mark.parametrize("line", sorted(set(map(str.strip, commands()))))
def test_each_command_is_one_that_the_command_line_takes(line):
    command, words = typer.main.get_command(app), shlex.split(re.sub(r"[\[\]]|\.\.\.", "", line))
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    command.make_context("pandfog", [{"N": "3", "SECONDS": "3"}.get(word, word) for word in words])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        other = page.parent / target if target else page
        assert other.exists(), target
        headings = re.findall(r"^#+ (.*)", other.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings
        ], anchor


def test_the_readme_measures_and_compares(phantom, tmp_path):
    write_series(tmp_path / "path/to/scan", *phantom)
    write_series(tmp_path / "later", *phantom, StudyDate="20200401", StudyInstanceUID="2.25.9")
    follow("pandfog segment later -o later-result", tmp_path)
    assert (
        "too small"
        in follow(
            block("README.md", "pandfog segment"), tmp_path, without="make env|activate"
        ).stdout
    )
    percent, grade = run(
        sys.executable, "-c", block("README.md", "import pandfog", "python"), cwd=tmp_path
    ).stdout.split()
    report = json.loads((tmp_path / "result/report.json").read_text())
    assert (float(percent), int(grade)) == (
        report["lungs"]["total"]["involved_percent"],
        report["severity"]["ct_grade"],
    )


def test_a_machine_is_set_up_and_its_accounts_are_managed(tmp_path):
    follow(block("docs/clinic.md", "pandfog doctor"), tmp_path, without="^pandfog agent$")
    assert (
        "ExecStart="
        in follow(block("docs/clinic.md", "--systemd").partition("|")[0], tmp_path).stdout
    )
    assert "secret" in follow(block("docs/web.md", "pandfog access"), tmp_path).stdout
    for settings in blocks("docs/web.md", "toml"):
        assert AgentSettings.model_validate(tomllib.loads(settings)).gateway


def test_curl_sends_a_study_and_fetches_its_report(phantom_series, tmp_path):
    program("curl"), program("jq")
    shutil.make_archive(tmp_path / "study", "zip", phantom_series)
    with WebGateway(tmp_path) as gateway:
        script = block("docs/web.md", "curl").replace("http://127.0.0.1:8080", gateway.url)
        said = follow(
            script.replace("SECRET", gateway.secret("ris", "read", "submit")), tmp_path
        ).stdout
    assert '"schema_version": 1' in said


@pytest.mark.slow
def test_a_researcher_trains_scores_and_serves_a_ct_model(manifest, phantom_nifti, tmp_path):
    shutil.copytree(manifest.parent, tmp_path / "ct")
    script = block("docs/training.md", "pandfog export").replace("SCAN", str(phantom_nifti))
    follow(
        script,
        tmp_path,
        without="pandfog manifest",
        train=[*CT, "--steps=60", "--set=training.learning_rate=0.02"],
    )
    assert {"worst.html", "model.zip", "result"} <= {path.name for path in tmp_path.iterdir()}


@pytest.mark.slow
def test_a_researcher_trains_and_uses_an_xray_model(xray_manifest, tmp_path):
    shutil.copytree(xray_manifest.parent, tmp_path / "cxr")
    shutil.copy(tmp_path / "cxr/76.png", tmp_path / "chest.png")
    script = block("docs/xray.md", "pandfog classify") + block("docs/training.md", "pandfog tune")
    said = follow(script, tmp_path, train=XRAY, tune=[*XRAY, "--steps=2", "--trials=2"]).stdout
    assert all(
        words in said
        for words in ("The source alone scores 66.7 %", '"pneumonia": 0.9', "The best has loss")
    )


@pytest.mark.slow
def test_one_command_federates_on_loopback(xray_manifest, tmp_path):
    """With the X-ray recipe, which starts sooner."""
    script = block("docs/federation.md", "federate local").replace(
        "ct/manifest.csv", str(xray_manifest)
    )
    said = follow(
        script.replace("--from shipped", ""), tmp_path, federate=[*XRAY, "--sites=3", "--steps=2"]
    ).stdout
    assert "Round 1 of 1 kept" in said
    assert len(list(tmp_path.glob("runs/together/sites/*/model.zip"))) == 3
    assert "north.pub" in follow(block("docs/federation.md", "federate key"), tmp_path).stdout
