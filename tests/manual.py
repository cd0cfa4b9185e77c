"""The manual's commands, as it prints them."""

import os
import re
import shlex
import sys
from pathlib import Path

from support import run

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "pandfog/assets/MODEL_CARD.md"]


def blocks(page, language="sh"):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL
    )


def block(page, holding, language="sh"):
    (found,) = (text for text in blocks(page, language) if holding in text)
    return found


def follow(script, folder, *, without=None, **more):
    """Run it in bash, less the lines that match `without`.

    `more` adds arguments, by subcommand, that make it quick.
    """
    cases = "".join(f'{name}) set -- "$@" {shlex.join(extra)};; ' for name, extra in more.items())
    lines = (line for line in script.splitlines() if not (without and re.search(without, line)))
    shim = f'pandfog() {{ case "$1" in {cases}esac; command pandfog "$@"; }}'
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return run(
        "bash",
        "-eo",
        "pipefail",
        "-c",
        "\n".join([shim, *lines]),
        cwd=folder,
        env=os.environ | {"PATH": path},
    )
