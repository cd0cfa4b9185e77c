"""What a refused scan leaves in place of a result, so that no one assumes it was normal."""

import json
from pathlib import Path

from pandfog.image.source import Identity
from pandfog.results import folder as files


def error_json(reason: str) -> bytes:
    """The content of `error.json`."""
    return (json.dumps({"schema_version": 1, "error": reason}, indent=2) + "\n").encode()


def save_refusal(folder: Path, reason: str, study: Identity | None) -> None:
    """Write `error.json` and, if the DICOM study is known, a picture that says "Not analysed"."""
    with files.staging(folder) as stage:
        (stage / files.ERROR).write_bytes(error_json(reason))
        if study:
            from pandfog.results.dicom.study import Study
            from pandfog.results.dicom.summary import write_not_analysed

            write_not_analysed(stage / files.SUMMARY, reason, Study(study))
