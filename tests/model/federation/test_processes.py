"""The commands, with real SuperLink and SuperNode processes under TLS."""

import csv
import ssl
import subprocess
import sys
from contextlib import ExitStack

import httpx
import pytest

from labelled import XRAY_CHANGES
from pandfog.errors import SettingsError
from pandfog.process.children import free_port
from pandfog_model.data.examples import read_rows
from pandfog_model.federation.keys import make_key, read_public_keys
from pandfog_model.federation.local import split_by_site, write_site_manifests
from support import cli, eventually

pytestmark = pytest.mark.slow
OPTIONS = ["--recipe=squeezenet", *(f"--set={change}" for change in XRAY_CHANGES)]


def test_training_outlives_a_killed_coordinator_and_a_killed_site_and_refuses_a_stranger(
    xray_manifest, xray_recipe, tmp_path
):
    homes = write_site_manifests(
        tmp_path, split_by_site(read_rows(xray_manifest, xray_recipe), 4, seed=5)
    )
    keys = {name: make_key(tmp_path / name) for name in (*homes, "stranger")}
    run, address = tmp_path / "run", f"127.0.0.1:{free_port()}"

    def said(name, text):
        return eventually(lambda: text in (tmp_path / f"{name}.out").read_text(), 300)

    with ExitStack() as stack:

        def start(name, *arguments):
            out = stack.enter_context((tmp_path / f"{name}.out").open("a"))
            command = [
                sys.executable,
                "-m",
                "pandfog_cli",
                "federate",
                *map(str, arguments),
                f"--address={address}",
            ]
            process = stack.enter_context(subprocess.Popen(command, stdout=out, stderr=out))
            stack.callback(process.kill)
            return process

        def coordinate():
            return start(
                "coordinator",
                "coordinate",
                *(keys[n][1] for n in homes),
                "-o",
                run,
                "--rounds=2",
                *OPTIONS,
            )

        def join(name, manifest, folder):
            certificate = run / "coordinator.crt"
            return start(
                name,
                "join",
                manifest,
                "-o",
                folder,
                "--key",
                keys[name][0],
                "--certificate",
                certificate,
            )

        coordinator = coordinate()
        said("coordinator", "Listening")
        sites = {name: join(name, home / "manifest.csv", home) for name, home in homes.items()}
        stranger = join("stranger", xray_manifest, tmp_path / "stranger")
        with httpx.Client(
            verify=ssl.create_default_context(cafile=run / "coordinator.crt")
        ) as client:
            assert client.post(f"https://{address}/v1/control/list-nodes").status_code == 404
        assert stranger.wait(200) == 1
        said("stranger", "refused the key")

        said("coordinator", "Round 1 of 2 kept")
        coordinator.kill()
        coordinator.wait()
        coordinator = coordinate()
        said("coordinator", "Going on after round 1")
        said("site-4", "Round 2 of 2: training")
        sites.pop("site-4").kill()
        assert coordinator.wait(300) == 0, (tmp_path / "coordinator.out").read_text()
        assert [site.wait(60) for site in sites.values()] == [0, 0, 0]

    with (run / "rounds.csv").open() as file:
        kept = [row["sites"] for row in csv.DictReader(file) if row["outcome"] == "kept"]
    assert kept == ["site-1 site-2 site-3 site-4", "site-1 site-2 site-3"]
    assert "site-4. Run this again when they can join" in (tmp_path / "coordinator.out").read_text()
    scored = cli("evaluate", xray_manifest, "--model", homes["site-1"] / "model.zip").stdout
    assert "on 15 images. The source alone scores 66.7 %" in scored


def test_keys_are_private_and_each_is_one_sites(tmp_path):
    private, public = make_key(tmp_path / "north")
    content = private.read_bytes()
    assert private.stat().st_mode & 0o077 == 0
    assert make_key(tmp_path / "north")[0].read_bytes() == content
    (copy := tmp_path / "south.pub").write_bytes(b"\xef\xbb\xbf" + public.read_bytes() + b"\r\n")
    with pytest.raises(SettingsError, match="repeats another site's"):
        read_public_keys([public, copy])
    with pytest.raises(SettingsError, match="is no site's public key"):
        read_public_keys([private])
