"""Measure lung opacity in chest CT: `pandfog.segment(path).save(folder)`."""

from importlib import import_module
from typing import TYPE_CHECKING

from pandfog.errors import PandfogError

if TYPE_CHECKING:
    from pandfog.image.volume import Volume
    from pandfog.pipeline import measure, segment
    from pandfog.results.result import Result
    from pandfog.scans import read_scan
    from pandfog.xray.classifier import classify

__all__ = ["PandfogError", "Result", "Volume", "classify", "measure", "read_scan", "segment"]
NO_LICENCE = "unspecified"

# Loaded on first use, so that the broker and `pandfog --help` import no imaging code.
_HOMES = {
    "classify": "xray.classifier",
    "measure": "pipeline",
    "segment": "pipeline",
    "Result": "results.result",
    "read_scan": "scans",
    "Volume": "image.volume",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'pandfog' has no attribute {name!r}")
    return getattr(import_module(f"pandfog.{_HOMES[name]}"), name)
