"""The Flax weights that a bundle carries, so that training can go on from it."""

import io
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pandfog.errors import TrainingError
from pandfog.inference.bundle import WEIGHTS, Archive, Bundle
from pandfog_model.recipe import CHEST_NETWORK_OF_TASK, AnyRecipe, ClassifierRecipe, recipe_of
from pandfog_model.training.checkpoint import flatten, name_of, new_learner, pack
from pandfog_model.training.devices import replicated
from pandfog_model.training.learner import POOLED, SHARED, Learner

NOT_EXPORTED: Any = {"name": True, "training": True, "network": {"gate", "pretrained"}}


def pack_weights(learner: Learner) -> bytes:
    """Return the exported path's variables as `.npz`, with kernels in float16 to save space."""
    kernels = {
        name: array.astype(np.float16)
        for name, array in flatten(learner.state[SHARED]["parameters"]).items()
    }
    return pack(
        kernels
        | flatten(learner.state[POOLED]["parameters"])
        | flatten(learner.state[POOLED]["statistics"]),
        compressed=True,
    )


def initial_learner(recipe: AnyRecipe, sites: Sequence[str], start: Archive[Any] | None) -> Learner:
    """Build a learner with the weights of `start`, or else with random or ImageNet weights."""
    learner = new_learner(recipe, sites, pretrained=not start)
    if start:
        start_from(start, learner, recipe)
    return learner


def start_from(bundle: Archive[Any], learner: Learner, recipe: AnyRecipe) -> None:
    """Load a bundle's weights into a learner.

    Each site starts from the pooled normalisation and a copy of the global decoder.

    Raises:
        TrainingError: If the bundle has another network or preprocessing than `recipe`, or lacks
            some weights.
    """
    task, member = "" if isinstance(recipe, ClassifierRecipe) else recipe.network.task, WEIGHTS
    if isinstance(bundle, Bundle) and (network := CHEST_NETWORK_OF_TASK.get(task)):
        bundle, member = bundle.owner_of(network), network.weights
    theirs, ours = (r.model_dump(exclude=NOT_EXPORTED) for r in (recipe_of(bundle, task), recipe))
    if theirs != ours:
        raise TrainingError(
            "The starting model has another network or preprocessing than the recipe",
            "Leave [network] and [preprocessing] out of the recipe, "
            "or use the model as --teacher instead.",
        )
    with np.load(io.BytesIO(bundle.member(member))) as stored:

        def fill(path: tuple[Any, ...], leaf: jax.Array) -> Any:
            name = name_of(path).removeprefix("ancillary/")
            if name.startswith("gates/"):
                return leaf
            if name not in stored:
                raise TrainingError(
                    f"The starting model lacks the weights {name}", "Export it with this release."
                )
            return stored[name].astype(leaf.dtype)

        for part in learner.state.values():
            for kind in ("parameters", "statistics"):
                part[kind] = replicated(jax.tree.map_with_path(fill, part[kind]))
