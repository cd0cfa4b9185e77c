"""Hyperparameter search, in which each trial trains a model and scores it on validation data."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pandfog.errors import SettingsError
from pandfog.inference.bundle import Archive, Bundle
from pandfog_model.data.examples import (
    check_batches,
    load_examples,
    patients_by_site,
    read_rows,
    training_batches,
)
from pandfog_model.data.records import Entry, train_and_val_rows
from pandfog_model.recipe import AnyRecipe, ClassifierRecipe, LobeRecipe, Recipe
from pandfog_model.training.devices import whole_batch
from pandfog_model.training.weights import initial_learner
from pandfog_model.tuning.glowworm import Points, Swarm

RATES = (1e-4, 3e-2)
RANGES: dict[type, dict[str, tuple[float, float]]] = {
    Recipe: {"synthetic_share": (0, 0.5), "decay_share": (0.1, 1)},
    LobeRecipe: {"weight_decay": (0, 0.6), "jitter": (0, 3)},
    ClassifierRecipe: {"dropout": (0, 0.6), "jitter": (0, 2)},
}
VALIDATION_SHARE, VALIDATION_EXAMPLES = 0.2, 512
STILL_ITERATIONS = 20


@dataclass(frozen=True)
class Trial:
    """The hyperparameters of one trial, and its validation loss."""

    settings: dict[str, float]
    loss: float


class _OutOfTrialsError(Exception):
    """Stops the swarm, possibly within an iteration, once the last trial is done."""


def tune(
    manifest: Path,
    recipe: AnyRecipe,
    *,
    trials: int,
    start: Archive[Any] | None = None,
    at_random: bool = False,
    on_trial: Callable[[Trial], None] = lambda trial: None,
) -> list[Trial]:
    """Search for the learning rate and two other settings by glowworm swarm optimisation.

    The method follows Laxmi Lydia et al. 2021, doi:10.1007/s00500-021-06514-6. Scans in the `test`
    split are never opened.

    Args:
        manifest: The manifest of the training data.
        recipe: The recipe that each trial varies.
        trials: The largest number of training runs to make.
        start: A model to take each trial's first weights from.
        at_random: Whether to draw every trial at random instead, as a baseline.
        on_trial: Called after each trial.

    Returns:
        All trials, in the order in which they ran.
    """
    recipe = recipe.trained(batch=whole_batch(recipe.training.batch))
    used, held_out = _split(read_rows(manifest, recipe), manifest, recipe.training.seed)
    examples = load_examples(used, recipe, start if isinstance(start, Bundle) else None)
    checks = check_batches(load_examples(held_out, recipe), recipe, VALIDATION_EXAMPLES)
    ranges, done = RANGES[type(recipe)], list[Trial]()

    def brightness(place: Points) -> float:
        values = [np.exp(np.interp(place[0], (0, 1), np.log(RATES)))]
        values += [
            np.interp(share, (0, 1), ends)
            for share, ends in zip(place[1:], ranges.values(), strict=True)
        ]
        settings = {
            name: float(f"{value:.3g}")
            for name, value in zip(("learning_rate", *ranges), values, strict=True)
        }
        tried = recipe.trained(**settings)
        learner = initial_learner(tried, sorted(patients_by_site(used)), start)
        for step, batches in training_batches(examples, tried, range(tried.training.steps)):
            learner.step(step, batches)
        loss = learner.loss(checks)
        done.append(Trial(settings, loss if math.isfinite(loss) else math.inf))
        on_trial(done[-1])
        if len(done) == trials:
            raise _OutOfTrialsError
        return math.exp(-done[-1].loss)

    rng, dimensions = np.random.default_rng(recipe.training.seed), 1 + len(ranges)
    # Few trials can be afforded, so the swarm is small, sees the whole cube and takes long steps.
    swarm = Swarm(
        trials if at_random else max(2, trials // 3), step=0.15, sensor_range=math.sqrt(dimensions)
    )
    with suppress(_OutOfTrialsError):
        for _ in zip(
            range(STILL_ITERATIONS * trials), swarm.fly(brightness, dimensions, rng), strict=False
        ):
            pass
    return done


def _split(rows: Sequence[Entry], manifest: Path, seed: int) -> tuple[list[Entry], list[Entry]]:
    """Return training and validation rows. Without `val` rows, a fifth of patients is held out."""
    used, held_out = train_and_val_rows(rows, manifest)
    if held_out:
        return used, held_out
    people = sorted({row.person for row in used})
    if len(people) < 2:
        raise SettingsError(
            f"{manifest} has no val rows, and one train patient", "Add a patient to score on."
        )
    order = np.random.default_rng(seed).permutation(len(people))
    chosen = {people[i] for i in order[: math.ceil(VALIDATION_SHARE * len(people))]}
    return (
        [row for row in used if row.person not in chosen],
        [row for row in used if row.person in chosen],
    )
