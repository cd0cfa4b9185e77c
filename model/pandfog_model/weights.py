"""The Flax weights that a bundle carries, so that training can go on from it."""

import io
import re

import jax
import numpy as np

from pandfog.bundle import WEIGHTS, Bundle
from pandfog.errors import TrainingError
from pandfog_model.checkpoint import flatten, pack
from pandfog_model.network import POOLED
from pandfog_model.recipe import Recipe
from pandfog_model.step import SHARED, Learner, Tree


def pack_weights(learner: Learner) -> bytes:
    """The exported path's variables. Kernels take half the room as float16."""
    parameters = learner.state["parameters"]
    kernels = {name: array.astype(np.float16) for name, array in flatten(parameters[SHARED]).items()}
    norms = flatten(parameters[POOLED]) | flatten(learner.state["statistics"])
    return pack(kernels | {name: array for name, array in norms.items() if f"/{POOLED}/" in name})


def start_from(bundle: Bundle, learner: Learner, recipe: Recipe) -> None:
    """Load a bundle's weights. Each site starts from the pooled normalisation and a copy of the global decoder."""
    trained_with = Recipe.model_validate(bundle.manifest.provenance["recipe"])
    if (trained_with.network, trained_with.preprocessing) != (recipe.network, recipe.preprocessing):
        raise TrainingError(
            "The starting model has another network or preprocessing than the recipe",
            "Copy [network] and [preprocessing] from the bundle's bundle.json into the recipe.",
        )
    with np.load(io.BytesIO(bundle.member(WEIGHTS))) as stored:

        def fill(tree: Tree) -> Tree:
            names = (re.sub(r"site:[^/]*", POOLED, re.sub(r"^ancillary/[^/]*/", "", name)) for name in flatten(tree))
            leaves, structure = jax.tree.flatten(tree)
            pairs = zip(names, leaves, strict=True)
            return jax.tree.unflatten(
                structure, [jax.numpy.array(stored.get(n, leaf), leaf.dtype) for n, leaf in pairs]
            )

        learner.state["parameters"] = {key: fill(part) for key, part in learner.state["parameters"].items()}
        learner.state["statistics"] = fill(learner.state["statistics"])
