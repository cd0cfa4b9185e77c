"""The command that classifies chest X-rays."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from pandfog.errors import ScanError, UnreadableError, one_line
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
    """Print the class probabilities of chest X-rays, using a model that you trained."""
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
            {"image": image}
            | (answers[image].model_dump() if image in answers else {"error": errors[image]})
            for image in images
        ]
        print(json.dumps(rows, indent=2))
    elif answers:
        print_table(
            [
                {"image": image} | {label: f"{p:.3f}" for label, p in answer.probabilities.items()}
                for image, answer in answers.items()
            ]
        )
        for image, answer in answers.items():
            for warning in answer.warnings:
                print(one_line(f"{image}: {warning}"))
        print(one_line(NOTICE))
    if errors:
        raise typer.Exit(1)
