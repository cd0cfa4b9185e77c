import os
import signal
import subprocess
import sys

import psutil
import pytest

from pandfog.process.children import free_port
from pandfog.results.report import read_report
from support import cli, eventually, has_masks_of, names_in


@pytest.mark.slow
def test_a_burst_spills_to_the_cloud(tmp_path):
    shown = cli("demo", "-o", tmp_path).stdout
    placements = [read_report(folder).placement for folder in sorted(tmp_path.glob("phantom-*"))]
    assert len(placements) >= 6
    assert sum(p.cloud for p in placements) > 0
    assert sum(p.edge for p in placements) > 0
    assert all(words in shown for words in ("worker-1", "worker-2", "with the cloud"))


@pytest.mark.slow
def test_a_lone_scan_stays_at_the_edge(phantom_series, phantom_result, tmp_path):
    """With a profile that does not exist and a proxy that does not answer, which the demo must not
    heed.
    """
    hostile = {"AWS_PROFILE": "absent", "HTTP_PROXY": "http://127.0.0.1:1", "no_proxy": ""}
    cli("demo", phantom_series, "-o", tmp_path, "--workers", 1, env=os.environ | hostile)
    assert read_report(tmp_path).placement.model_dump() == {"edge": 40, "cloud": 0}
    assert has_masks_of(tmp_path, phantom_result)


def test_without_workers_the_cloud_does_all_and_bad_scans_stop_nothing(
    phantom_nifti, phantom_result, tmp_path
):
    (tmp_path / "cut.nii.gz").write_bytes(phantom_nifti.read_bytes()[:9000])
    done = cli(
        "demo",
        "absent",
        "cut.nii.gz",
        phantom_nifti,
        "-o",
        "out",
        "--workers",
        0,
        cwd=tmp_path,
        check=False,
    )
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 2)
    assert read_report(tmp_path / "out" / "phantom").placement.model_dump() == {
        "edge": 0,
        "cloud": 40,
    }
    assert has_masks_of(tmp_path / "out" / "phantom", phantom_result)
    assert names_in(tmp_path / "out") == {"phantom", "summary.csv", "contact_sheet.html"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_no_process_is_left_behind(tmp_path, number):
    command = [sys.executable, "-m", "pandfog_cli", "demo", "-o", tmp_path / "out"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, env=os.environ | {"TMPDIR": str(tmp_path)}
    ) as demo:
        children = eventually(
            lambda: len(found := psutil.Process(demo.pid).children()) == 6 and found
        )
        demo.send_signal(number)
        assert b"Traceback" not in demo.communicate(timeout=60)[1]
    assert demo.returncode != 0
    eventually(
        lambda: not [c for c in children if c.is_running() and c.status() != psutil.STATUS_ZOMBIE],
        30,
    )
    assert number == signal.SIGKILL or not list(tmp_path.iterdir())


@pytest.mark.slow
def test_up_restarts_a_worker_that_dies(tmp_path):
    command = [
        sys.executable,
        "-m",
        "pandfog_cli",
        "up",
        "--port",
        str(free_port()),
        "--workers",
        "1",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as up:

        def workers():
            return [
                c
                for c in psutil.Process(up.pid).children()
                if c.cmdline()[-1].endswith("worker-1.toml")
            ]

        try:
            assert any("Ctrl-C stops it" in line for line in up.stdout)
            (first,) = workers()
            first.kill()
            assert up.stdout.readline() == "worker-1 stopped, and was started again.\n"
            (second,) = workers()
            assert second.pid != first.pid
        finally:
            up.terminate()
    assert up.returncode == 0
