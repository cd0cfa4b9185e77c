"""The training loop."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import monotonic

from pandfog.bundle import Bundle
from pandfog.errors import TrainingError
from pandfog.results.folder import require_writable
from pandfog_model.checkpoint import CHECKPOINT, Run, load_checkpoint, save_checkpoint
from pandfog_model.data import Sampler, TrainingScan
from pandfog_model.manifest import read_manifest
from pandfog_model.recipe import Recipe
from pandfog_model.step import Learner
from pandfog_model.weights import start_from

CHECKPOINT_EVERY_S = 60.0


def train(
    manifest: Path,
    recipe: Recipe,
    folder: Path,
    *,
    start: Bundle | None = None,
    on_step: Callable[[int, float], None] = lambda step, loss: None,
) -> Run:
    """Train on the manifest's `train` split, going on from the checkpoint in `folder` if there is one."""
    require_writable(folder)
    rows = read_manifest(manifest, "train")
    scans = [TrainingScan.load(row, recipe.preprocessing) for row in rows]
    wanted = Run(
        recipe=recipe,
        patients_by_site=Counter(site for site, _ in sorted({(row.site, row.patient) for row in rows})),
        data_sha256=_fingerprint(scans),
        started_from=start.sha256 if start else None,
    )
    run, learner = _begin(wanted, folder, start)
    sampler, saved_at = Sampler(scans, recipe), monotonic()
    with ThreadPoolExecutor(1) as background:
        upcoming = background.submit(sampler.draw, run.step)
        for step in range(run.step, recipe.training.steps):
            site, batch = upcoming.result()
            upcoming = background.submit(sampler.draw, step + 1)
            if not math.isfinite(loss := learner.step(step, site, batch)):
                raise TrainingError(
                    f"The loss became {loss} at step {step + 1}; the checkpoint of step {run.step} is kept",
                    "Lower the recipe's learning_rate and train into a new folder.",
                )
            if step + 1 == recipe.training.steps or monotonic() - saved_at >= CHECKPOINT_EVERY_S:
                run, saved_at = run.model_copy(update={"step": step + 1}), monotonic()
                save_checkpoint(folder, run, learner)
            on_step(step + 1, loss)
    return run


def _begin(wanted: Run, folder: Path, start: Bundle | None) -> tuple[Run, Learner]:
    if not (folder / CHECKPOINT).exists():
        folder.mkdir(parents=True, exist_ok=True)
        learner = wanted.new_learner()
        if start:
            start_from(start, learner, wanted.recipe)
        save_checkpoint(folder, wanted, learner)
        return wanted, learner
    run, learner = load_checkpoint(folder)
    if run.model_copy(update={"step": 0}) != wanted:
        raise TrainingError(
            f"{folder} holds a run with another recipe, step count, starting model or data",
            "Repeat that run's command to resume it, or train into a new folder.",
        )
    return run, learner


def _fingerprint(scans: Sequence[TrainingScan]) -> str:
    digest = hashlib.sha256()
    for scan in scans:
        for part in (scan.site.encode(), scan.masks.tobytes(), *(slab.slices.tobytes() for slab in scan.slabs)):
            digest.update(part)
    return digest.hexdigest()
