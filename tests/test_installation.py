import os
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from support import has_masks_of, run

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


def test_a_wheel_installed_without_the_lock_segments_and_brings_no_extra(
    phantom_series, phantom_result, tmp_path
):
    uv, python = find_uv_bin(), tmp_path / "venv" / "bin" / "python"
    run(uv, "build", "--wheel", "--python", sys.executable, "-o", tmp_path, ROOT)
    run(uv, "venv", "--python", sys.executable, tmp_path / "venv", cwd=tmp_path)
    run(uv, "pip", "install", "--python", python, *tmp_path.glob("*.whl"), cwd=tmp_path)
    installed = run(uv, "pip", "freeze", "--python", python, cwd=tmp_path).stdout
    assert not [name for name in ("jax", "aws-cdk", "moto") if name in installed]
    options = {"cwd": tmp_path, "env": {"PATH": os.environ["PATH"]}}
    run(python.with_name("pandfog"), "segment", phantom_series, "-o", "out", **options)
    assert has_masks_of(tmp_path / "out", phantom_result)
    assert "[gateway]" in run(python.with_name("pandfog"), "agent", "--example", **options).stdout
    for command, extra in ((["demo"], "local"), (["train", "manifest.csv"], "train")):
        assert (
            f"'{extra}' extra"
            in run(python.with_name("pandfog"), *command, "-o", "x", check=False, **options).stderr
        )


@pytest.mark.parametrize(
    "platform",
    ["aarch64-manylinux_2_36", "aarch64-apple-darwin", "x86_64-pc-windows-msvc"],
    ids=["pi", "macos", "windows"],
)
def test_the_plain_install_needs_no_compiler(platform):
    options = [
        "--python-platform",
        platform,
        "--python-version",
        "3.14",
        "--only-binary",
        ":all:",
        "--python",
        sys.executable,
    ]
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    assert (
        "onnxruntime=="
        in run(
            find_uv_bin(), "pip", "compile", *options, ROOT / "pyproject.toml", env=environment
        ).stdout
    )
