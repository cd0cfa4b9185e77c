"""Packing this installation as a wheel, so that a cloud job runs the code that submitted it.

No checkout is needed.
"""

import hashlib
import io
import zipfile
from base64 import urlsafe_b64encode
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path

PACKAGES = (
    "pandfog",
    "pandfog_cli",
    "pandfog_edge",
    "pandfog_functions",
    "pandfog_infra",
    "pandfog_model",
)
WHEEL = b"Wheel-Version: 1.0\nGenerator: pandfog\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def own_wheel() -> tuple[str, bytes]:
    """Return the wheel's file name and its content."""
    installed = distribution("pandfog")
    stem = f"pandfog-{installed.version}"
    members = {
        path.relative_to(root.parent).as_posix(): path.read_bytes()
        for root in (Path(str(files(package))) for package in PACKAGES)
        for path in sorted(root.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    members[f"{stem}.dist-info/METADATA"] = (installed.read_text("METADATA") or "").encode()
    members[f"{stem}.dist-info/WHEEL"] = WHEEL
    record = f"{stem}.dist-info/RECORD"
    lines = [
        f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in members.items()
    ]
    members[record] = "".join([*lines, f"{record},,\n"]).encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return f"{stem}-py3-none-any.whl", buffer.getvalue()


def _digest(content: bytes) -> str:
    """Return a hash in the form that a wheel's RECORD file uses."""
    return urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
