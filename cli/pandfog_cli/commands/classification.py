"""The command that classifies chest X-rays."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from pandfog.errors import ScanError, UnreadableError
from pandfog_cli.options import Json


def classify(
    images: Annotated[
        list[str], typer.Argument(metavar="IMAGE...", help="DICOM, PNG or JPEG files.")
    ],
    model: Annotated[
        Path,
        typer.Option(help="A squeezenet bundle that you trained. None is shipped.", readable=False),
    ],
    as_json: Json = False,
) -> None:
    """Give chest X-rays' class probabilities, by a model of your own."""
    import json

    from pandfog.errors import one_line
    from pandfog.xray.classifier import NOTICE, Classifier, classify
    from pandfog_cli.tables import print_table

    classifier, answers, errors = Classifier.load(model), {}, {}
    for image in images:
        try:
            answers[image] = classify(image, model=classifier)
        except (ScanError, UnreadableError) as error:
            errors[image] = str(error)
            print(f"error: {error}", file=sys.stderr)
    if as_json:
        rows = [
            {"image": i} | (answers[i].model_dump() if i in answers else {"error": errors[i]})
            for i in images
        ]
        print(json.dumps(rows, indent=2))
    elif answers:
        print_table(
            [
                {"image": i} | {k: f"{p:.3f}" for k, p in a.probabilities.items()}
                for i, a in answers.items()
            ]
        )
        for line in (
            *(f"{i}: {warning}" for i, answer in answers.items() for warning in answer.warnings),
            NOTICE,
        ):
            print(one_line(line))
    if errors:
        raise typer.Exit(1)
