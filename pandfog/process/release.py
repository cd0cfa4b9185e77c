"""Which version of PANDFOG is running."""

from functools import cache
from importlib.metadata import version


@cache
def release() -> str:
    """The installed version of PANDFOG."""
    return version("pandfog")
