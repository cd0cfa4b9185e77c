"""The example settings file and the systemd unit."""

import getpass
import sys
from importlib.resources import files
from pathlib import Path

from pandfog.fog.settings import AgentSettings


def settings_file() -> str:
    """Return the text of the example settings file."""
    return (files(__package__) / "pandfog.toml").read_text()


def systemd_unit(path: Path, settings: AgentSettings) -> str:
    """Return a systemd unit for the current user, this installation and the settings at `path`."""
    folders = (
        [settings.data, settings.gateway.results, settings.gateway.watch]
        if settings.gateway
        else []
    )
    return (
        (files(__package__) / "pandfog.service")
        .read_text()
        .format(
            user=getpass.getuser(),
            python=_quoted(Path(sys.executable)).replace("$", "$$"),
            settings=_quoted(path.resolve()).replace("$", "$$"),
            folders=" ".join(_quoted(folder) for folder in folders if folder),
        )
    )


def _quoted(path: Path) -> str:
    """Quote a path for use in a systemd unit."""
    escaped = (
        str(path).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%").replace("\n", "\\n")
    )
    return f'"{escaped}"'
