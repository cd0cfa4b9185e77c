"""The training loop."""

import math
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from time import monotonic
from typing import Any

import jax
import numpy as np

from pandfog import NO_LICENCE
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
from pandfog_model.data.records import train_and_val_rows
from pandfog_model.recipe import AnyRecipe, differs_only_in_defaults
from pandfog_model.training.checkpoint import (
    CHECKPOINT,
    Run,
    load_checkpoint,
    save_checkpoint,
    stored_run,
)
from pandfog_model.training.curves import Curves
from pandfog_model.training.devices import require_agreement, whole_batch
from pandfog_model.training.learner import Learner
from pandfog_model.training.upgrade import as_before
from pandfog_model.training.weights import initial_learner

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
    """Train on the manifest's `train` split, resuming from a checkpoint if `folder` has one.

    Args:
        manifest: The manifest of the training data.
        recipe: The network and its training settings.
        folder: Where the checkpoint and curves go. Several processes share one folder, and only the
            first writes to it.
        start: A model to take the first weights from.
        teacher: A model to distil. It defaults to `start`, so that the network does not forget what
            the new labels leave out.
        checkpoint_every_s: The interval between checkpoints.
        on_step: Called after each step, with its number and its loss.
        on_checkpoint: Called after each checkpoint is written.

    Returns:
        The finished run.

    Raises:
        TrainingError: If `folder` holds a different run, or the loss or a weight is not finite.
    """
    require_writable(folder)
    teacher = teacher or (start if isinstance(start, Bundle) else None)
    recipe = recipe.trained(batch=whole_batch(recipe.training.batch))
    earlier = stored_run(folder)
    upgraded = earlier if earlier and earlier.format_version == 2 else None
    if upgraded and differs_only_in_defaults(recipe, upgraded.recipe):
        recipe = upgraded.recipe
    rows = read_rows(manifest, recipe)
    used, held_out = train_and_val_rows(rows, manifest)
    for row in rows:
        if row.split == "test" and isinstance(row, Row):
            row.load()  # Report a bad test row now, rather than after training.
    examples = load_examples(used, recipe, teacher)
    validation = load_examples(held_out, recipe) if held_out else None
    wanted = Run(
        recipe=recipe,
        patients_by_site=patients_by_site(used),
        data_sha256=fingerprint(examples),
        started_from=start.sha256 if start else None,
        teacher=teacher.sha256 if teacher else None,
        licence=start.manifest.licence if start else NO_LICENCE,
    )
    wanted = as_before(wanted, upgraded) if upgraded else wanted
    run, learner = _begin(wanted, folder, start)
    require_agreement(run.model_dump_json())
    is_leader, saved_at = jax.process_index() == 0, monotonic()
    with closing(Curves(folder, run.step, validation, recipe, enabled=is_leader)) as curves:
        for done, batches in training_batches(
            examples, recipe, range(run.step, recipe.training.steps)
        ):
            step, loss = done + 1, learner.step(done, batches)
            due = is_leader and (
                step == recipe.training.steps or monotonic() - saved_at >= checkpoint_every_s
            )
            if not math.isfinite(loss) or (due and not _finite(learner)):
                raise TrainingError(
                    f"The loss or a weight is no number at step {step}; "
                    f"the checkpoint of step {run.step} is kept",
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
    """Start the wanted run, or resume it from the checkpoint in `folder`."""
    if not (folder / CHECKPOINT).exists():
        learner = initial_learner(wanted.recipe, sorted(wanted.patients_by_site), start)
        if jax.process_index() == 0:
            folder.mkdir(parents=True, exist_ok=True)
            save_checkpoint(folder, wanted, learner)
        return wanted, learner
    run, learner = load_checkpoint(folder)
    if run.model_copy(update={"step": 0}) != wanted:
        raise TrainingError(
            f"{folder} holds a run with another recipe, step count, batch, starting model, "
            "teacher or data",
            "Repeat that run's command to resume it, or train into a new folder.",
        )
    return run, learner


def _finite(learner: Learner) -> bool:
    return all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(learner.state))
