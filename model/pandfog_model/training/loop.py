"""The training loop."""

import math
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from time import monotonic
from typing import Any

import jax
import numpy as np

from pandfog.errors import TrainingError
from pandfog.inference.bundle import Archive, Bundle
from pandfog.storage.ownership import require_writable
from pandfog_model.data.examples import (
    fingerprint,
    load_examples,
    patients_by_site,
    read_rows,
    training_batches,
)
from pandfog_model.data.manifest import Row
from pandfog_model.data.records import rows_of
from pandfog_model.recipe import AnyRecipe
from pandfog_model.training.checkpoint import CHECKPOINT, Run, load_checkpoint, save_checkpoint
from pandfog_model.training.curves import Curves
from pandfog_model.training.devices import require_agreement, whole_batch
from pandfog_model.training.learner import Learner
from pandfog_model.training.weights import start_from

CHECKPOINT_EVERY_S = 60.0


def train(
    manifest: Path,
    recipe: AnyRecipe,
    folder: Path,
    *,
    start: Archive[Any] | None = None,
    teacher: Bundle | None = None,
    checkpoint_every_s: float = CHECKPOINT_EVERY_S,
    on_step: Callable[[int, float], None] = lambda step, loss: None,
    on_checkpoint: Callable[[], None] = lambda: None,
) -> Run:
    """Train on the manifest's `train` split, going on from the checkpoint in `folder` if there is one.

    Without a teacher, the starting model teaches, so that it does not forget what the new labels leave out.
    Several processes share one folder, and the first writes it.
    """
    require_writable(folder)
    teacher = teacher or (start if isinstance(start, Bundle) else None)
    recipe = recipe.trained(batch=whole_batch(recipe.training.batch))
    rows = read_rows(manifest, recipe)
    used, held_out = rows_of("train", rows, manifest), [row for row in rows if row.split == "val"]
    for row in rows:
        if row.split == "test" and isinstance(row, Row):
            row.load()  # a bad row is better found before the training than after it
    examples, validation = (
        load_examples(used, recipe, teacher),
        load_examples(held_out, recipe) if held_out else None,
    )
    wanted = Run(
        recipe=recipe,
        patients_by_site=patients_by_site(used),
        data_sha256=fingerprint(examples),
        started_from=start.sha256 if start else None,
        teacher=teacher.sha256 if teacher else None,
    )
    run, learner = _begin(wanted, folder, start)
    require_agreement(run.model_dump_json())
    leads, saved_at = jax.process_index() == 0, monotonic()
    with closing(Curves(folder, run.step, validation, enabled=leads)) as curves:
        for done, batches in training_batches(
            examples, recipe, range(run.step, recipe.training.steps)
        ):
            step, loss = done + 1, learner.step(done, batches)
            due = leads and (
                step == recipe.training.steps or monotonic() - saved_at >= checkpoint_every_s
            )
            if not math.isfinite(loss) or (due and not _finite(learner)):
                raise TrainingError(
                    f"The loss or a weight is no number at step {step}; the checkpoint of step {run.step} is kept",
                    "Lower the recipe's learning_rate and train into a new folder.",
                )
            curves.add_loss(step, loss, pooled=None in batches)
            if due:
                run = run.model_copy(update={"step": step})
                save_checkpoint(folder, run, learner)
                curves.add_validation(step, learner)
                on_checkpoint()
                saved_at = monotonic()
            on_step(step, loss)
    return run.model_copy(update={"step": recipe.training.steps})


def _begin(wanted: Run, folder: Path, start: Archive[Any] | None) -> tuple[Run, Learner]:
    if not (folder / CHECKPOINT).exists():
        learner = wanted.new_learner(pretrained=not start)
        if start:
            start_from(start, learner, wanted.recipe)
        if jax.process_index() == 0:
            folder.mkdir(parents=True, exist_ok=True)
            save_checkpoint(folder, wanted, learner)
        return wanted, learner
    run, learner = load_checkpoint(folder)
    if run.model_copy(update={"step": 0}) != wanted:
        raise TrainingError(
            f"{folder} holds a run with another recipe, step count, batch, starting model, teacher or data",
            "Repeat that run's command to resume it, or train into a new folder.",
        )
    return run, learner


def _finite(learner: Learner) -> bool:
    return all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(learner.state))
