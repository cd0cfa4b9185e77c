"""The list of commands, and how a refusal is shown."""

import sys
from typing import Annotated

import typer
import typer.core

from pandfog.cores import tune_interpreter
from pandfog.errors import PandfogError
from pandfog.privacy import silence_pydicom
from pandfog_cli import classifying, cloud, federating, fleet, measuring, models, scoring, trial

typer.core.HAS_RICH = False  # or the release that Flower pins loads rich for `--help`, and escapes its brackets
app = typer.Typer(rich_markup_mode=None, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

for command in (
    *(measuring.segment, measuring.compare, trial.demo, trial.up),
    *(fleet.agent, fleet.submit, fleet.status, fleet.doctor, fleet.access),
    *(models.manifest, models.train, models.tune, scoring.evaluate, models.export, classifying.classify),
    *(cloud.enroll, cloud.revoke, cloud.publish),
):
    app.command()(command)
app.add_typer(federating.federate, name="federate")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("pandfog"))
        raise typer.Exit


@app.callback()
def pandfog(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Measure lung opacity in chest CT. Research software, not a medical device."""


def main() -> None:
    tune_interpreter()
    silence_pydicom()
    try:
        app(prog_name="pandfog")
    except PandfogError as error:
        sys.exit(f"error: {error}")
