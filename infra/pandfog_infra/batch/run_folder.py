"""What a cloud run keeps in S3, and how its container starts."""

from typing import Literal

from pydantic import BaseModel

from pandfog_model.recipe import Recipe

DATA_PREFIX, RUNS_PREFIX = "data/", "runs/"
BUCKET_VARIABLE, RUN_VARIABLE = "PANDFOG_BUCKET", "PANDFOG_RUN"
REQUEST, CODE, STATE, BUNDLE = "request.json", "code/", "state/", "model.zip"
PINS = "pins.txt"

BOOTSTRAP = f"""\
cd "$(mktemp -d)"
pip install --quiet boto3
python - <<'END'
import boto3, os
bucket = boto3.resource("s3").Bucket(os.environ["{BUCKET_VARIABLE}"])
for item in bucket.objects.filter(\
Prefix="{RUNS_PREFIX}" + os.environ["{RUN_VARIABLE}"] + "/{CODE}"):
    bucket.download_file(item.key, os.path.basename(item.key))
END
pip install --quiet --constraint {PINS} "$(ls *.whl)[gpu]"
exec python -m pandfog_infra.batch.job
"""
"""The container's start script, which works in any image that has Python.

It installs the release that submitted the job, with the locked libraries.
"""


class Request(BaseModel, frozen=True):
    """What a job should train. Files are named by their keys under `DATA_PREFIX`."""

    format_version: Literal[1] = 1
    recipe: Recipe
    rows: list[dict[str, str]]
    start: str | None
    teacher: str | None
    licence: str


def run_prefix(run: str) -> str:
    return f"{RUNS_PREFIX}{run}/"
