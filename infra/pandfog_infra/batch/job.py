"""The Batch job's entry point.

It resumes from the run's last checkpoint in S3, so it may be killed at any time.
"""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import boto3

from pandfog.errors import PandfogError
from pandfog.fog.bucket import Bucket
from pandfog.inference.bundle import load_bundle
from pandfog_infra.batch import run_folder
from pandfog_model.data.manifest import FILE_COLUMNS, OPTIONAL_COLUMNS, write_manifest
from pandfog_model.export.bundle import export
from pandfog_model.training.checkpoint import CHECKPOINT, load_checkpoint
from pandfog_model.training.loop import CHECKPOINT_EVERY_S, train

PROGRESS_LINES = 200


def run_job(bucket: Bucket, run: str, scratch: Path, checkpoint_every_s: float) -> None:
    """Download a run's request and data, train, and upload checkpoints and the final bundle."""
    prefix = run_folder.run_prefix(run)
    request = run_folder.Request.model_validate_json(bucket.get(prefix + run_folder.REQUEST))
    state, manifest = scratch / "state", scratch / "manifest.csv"
    state.mkdir()
    scans = {row.get(c) for row in request.rows for c in (*FILE_COLUMNS, *OPTIONAL_COLUMNS)}
    for name in filter(None, scans | {request.start, request.teacher}):
        bucket.client.download_file(bucket.name, run_folder.DATA_PREFIX + name, str(scratch / name))
    write_manifest(manifest, request.rows)
    key = prefix + run_folder.STATE + CHECKPOINT
    if bucket.keys(key):
        bucket.client.download_file(bucket.name, key, str(state / CHECKPOINT))
        print("Going on from the last checkpoint")
    steps = request.recipe.training.steps

    def on_step(step: int, loss: float) -> None:
        if step % max(1, steps // PROGRESS_LINES) == 0:
            print(f"step {step}/{steps} loss {loss:.3f}")

    def on_checkpoint() -> None:
        for path in state.iterdir():
            bucket.client.upload_file(str(path), bucket.name, prefix + run_folder.STATE + path.name)

    start, teacher = (
        load_bundle(scratch / name) if name else None for name in (request.start, request.teacher)
    )
    train(
        manifest,
        request.recipe,
        state,
        start=start,
        teacher=teacher,
        checkpoint_every_s=checkpoint_every_s,
        on_step=on_step,
        on_checkpoint=on_checkpoint,
    )
    on_checkpoint()  # the curves are complete only now
    bucket.put(
        prefix + run_folder.BUNDLE, export(*load_checkpoint(state), licence=request.licence).content
    )
    print("The bundle is delivered")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        try:
            run_job(
                Bucket(boto3.client("s3"), os.environ[run_folder.BUCKET_VARIABLE]),
                os.environ[run_folder.RUN_VARIABLE],
                Path(folder),
                float(os.environ.get("PANDFOG_CHECKPOINT_EVERY_S", CHECKPOINT_EVERY_S)),
            )
        except PandfogError as error:
            sys.exit(f"error: {error}")
