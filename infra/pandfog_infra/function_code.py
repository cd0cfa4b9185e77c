"""Each function's code and libraries, as a folder for Lambda. uv fetches the target's wheels, with no Docker."""

import shutil
import subprocess
import sys
import warnings
from importlib.resources import as_file, files
from pathlib import Path

from uv import find_uv_bin

from pandfog.errors import FogError
from pandfog_infra.functions import Function

PYTHON = "3.12"
ARM64 = "aarch64-manylinux_2_28"
LIMIT_BYTES = 250 * 2**20
UNUSED = (
    *("bin", ".lock", "*/tests", "numpy/*/tests", "numpy/f2py", "numpy/_core/include"),
    *(
        "onnxruntime/capi/libonnxruntime.so*",
        "onnxruntime/tools",
        "onnxruntime/transformers",
        "onnxruntime/quantization",
    ),
)


def build(function: Function, folder: Path, *, platform: str = ARM64) -> Path:
    """Fill an empty folder. This works from an installed package as from a checkout."""
    with as_file(files(__package__) / "pins" / f"{function.name}.txt") as pins:
        target = ["--target", str(folder), "--python-platform", platform, "--python-version", PYTHON]
        _uv("pip", "install", *target, "--only-binary", ":all:", "--no-deps", "--link-mode", "copy", "-r", str(pins))
    for pattern in UNUSED:
        for path in list(folder.glob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    for package in ("pandfog", "pandfog_functions"):
        skipped = shutil.ignore_patterns("__pycache__", *([] if function.ships_model else ["assets"]))
        shutil.copytree(str(files(package)), folder / package, ignore=skipped)
    _compile(folder)
    if (size := size_bytes(folder)) > LIMIT_BYTES:
        raise FogError(
            f"The {function.name} function takes {size >> 20} MiB, past Lambda's 250", "Ship a smaller model."
        )
    return folder


def size_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _compile(folder: Path) -> None:
    """Lambda's disk is read-only, so without bytecode each cold start compiles. Zipping loses times, hence hashes."""
    if ".".join(map(str, sys.version_info[:2])) == PYTHON:
        python = sys.executable
    else:
        found = subprocess.run(
            [find_uv_bin(), "python", "find", "--no-project", PYTHON], capture_output=True, text=True
        )
        if found.returncode:
            warnings.warn(
                f"No Python {PYTHON} was found to compile the functions, so their cold starts will be slower",
                stacklevel=2,
            )
            return
        python = found.stdout.strip()
    options = ["-qq", "-j", "0", "--invalidation-mode", "unchecked-hash", "-d", "/var/task"]
    subprocess.run([python, "-m", "compileall", *options, str(folder)], check=False)


def _uv(*arguments: str) -> None:
    done = subprocess.run(
        [find_uv_bin(), "--quiet", *arguments, "--python", sys.executable], capture_output=True, text=True
    )
    if done.returncode:
        raise FogError(f"A function's libraries can't be fetched: {done.stderr}", "Check the way to the package index.")
