"""An agent as a child of the loopback stack."""

from pathlib import Path

from pandfog.fog.settings import load_settings
from pandfog.process.cores import tune_interpreter
from pandfog_edge.agent import serve


def run(settings: str) -> None:
    """Run an agent with this settings file until it is stopped."""
    tune_interpreter()
    serve(load_settings(Path(settings)))
