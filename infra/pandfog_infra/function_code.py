"""Building each function's code and libraries as a folder for Lambda.

uv fetches the wheels for the target platform, so Docker is not needed.
"""

import shutil
import subprocess
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import version
from importlib.resources import as_file, files
from pathlib import Path

from uv import find_uv_bin

from pandfog.errors import FogError
from pandfog.fog.policy import SitePolicy
from pandfog_functions.environment import SITES, SITES_FILE
from pandfog_infra.functions import Function

PYTHON = "3.14"
ARM64 = "aarch64-manylinux_2_28"
LIMIT_BYTES = 250 * 2**20
UNUSED = (
    "bin",
    ".lock",
    "*/tests",
    "*/*/tests",
    "**/*.pyi",
    "numpy/f2py",
    "numpy/_core/include",
    "tzdata",
    "google",
    "onnxruntime/capi/libonnxruntime.so*",
    "onnxruntime/tools",
    "onnxruntime/transformers",
    "onnxruntime/quantization",
    "pydicom/data/test_files",
    "pydicom/data/charset_files",
    "_CharLS*",
    "jpeg_ls",
    "PIL/_avif*",
    "pillow.libs/libavif*",
    # An asset's hash covers its files, and these name the folder that it was built in.
    "*.dist-info/RECORD",
    "*.dist-info/direct_url.json",
)
AWS_SERVICES = ("dynamodb", "s3", "sqs")
CODECS = ("_shared", "_jpeg8.", "_jpeg.", "_ljpeg.", "_jpegls.", "_jpeg2k.")


def build(
    function: Function, folder: Path, sites: Mapping[str, SitePolicy], *, platform: str = ARM64
) -> Path:
    """Fill an empty folder with a function's code, libraries and list of sites.

    This works both from an installed package and from a checkout.
    """
    with as_file(files(__package__) / "pins" / f"{function.name}.txt") as pins:
        _install(pins, folder, platform)
    _remove(path for pattern in UNUSED for path in folder.glob(pattern))
    _remove(path for path in folder.glob("botocore/data/*/") if path.name not in AWS_SERVICES)
    _remove(_unused_codecs(folder))
    for package in ("pandfog", "pandfog_functions"):
        skipped = shutil.ignore_patterns(
            "__pycache__", *([] if function.ships_model else ["assets"])
        )
        shutil.copytree(str(files(package)), folder / package, ignore=skipped)
    _write_metadata(folder)
    (folder / SITES_FILE).write_bytes(SITES.dump_json(dict(sites)))
    _compile(folder)
    for path in (folder, *folder.rglob("*")):  # whatever the umask: Lambda runs as another user
        path.chmod(0o755 if path.is_dir() else 0o644)
    if (size := size_bytes(folder)) > LIMIT_BYTES:
        raise FogError(
            f"The {function.name} function takes {size >> 20} MiB, past Lambda's 250",
            "Ship a smaller model.",
        )
    return folder


def size_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _remove(paths: Iterable[Path]) -> None:
    for path in list(paths):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def _unused_codecs(folder: Path) -> Iterator[Path]:
    """Yield the modules and libraries of imagecodecs that DICOM does not need.

    It has 100 MB of codecs, and DICOM needs three. A library is kept if a needed binary contains
    its name.
    """
    unused, needed = set(folder.glob("imagecodecs.libs/*")), []
    for module in folder.glob("imagecodecs/*.so"):
        if module.name.startswith(CODECS):
            needed.append(module)
        else:
            yield module
    for binary in needed:
        content = binary.read_bytes()
        named = {library for library in unused if library.name.encode() in content}
        needed += named
        unused -= named
    yield from unused


def _write_metadata(folder: Path) -> None:
    """Write the package's version, because results name the release that made them."""
    dist_info = folder / f"pandfog-{version('pandfog')}.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: pandfog\nVersion: {version('pandfog')}\n"
    )


def _compile(folder: Path) -> None:
    """Compile the folder to bytecode.

    Lambda's disk is read-only, so without bytecode each cold start compiles the code. The files are
    hash-based, because zipping loses modification times.
    """
    if ".".join(map(str, sys.version_info[:2])) == PYTHON:
        python = sys.executable
    else:
        found = subprocess.run(
            [find_uv_bin(), "python", "find", "--no-project", PYTHON],
            capture_output=True,
            text=True,
        )
        if found.returncode:
            warnings.warn(
                f"No Python {PYTHON} was found to compile the functions, "
                "so their cold starts will be slower",
                stacklevel=2,
            )
            return
        python = found.stdout.strip()
    options = ["-qq", "-j0", "--invalidation-mode=unchecked-hash", f"-s{folder}", "-p/var/task"]
    subprocess.run([python, "-m", "compileall", *options, str(folder)], check=False)


def _install(pins: Path, folder: Path, platform: str) -> None:
    """Install exactly the pinned wheels for this platform into the folder."""
    done = subprocess.run(
        [
            *(find_uv_bin(), "--quiet", "pip", "install", "-r", str(pins)),
            *("--target", str(folder), "--python-platform", platform, "--python-version", PYTHON),
            *("--only-binary", ":all:", "--no-deps", "--link-mode", "copy"),
            *("--python", sys.executable),
        ],
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise FogError(
            f"A function's libraries can't be fetched: {done.stderr}",
            "Check the connection to the package index.",
        )
