"""Converts the shared part of a network to and from one vector: parameters, then statistics.

For the CT network, that part is the shared kernels and the pooled normalisation. It excludes a
site's own normalisation, ancillary decoder and gates, a classifier's last layer, and the
optimiser's state.
"""

from typing import Any

import jax
import numpy as np

from pandfog.image.arrays import Floats
from pandfog_model.training.devices import Tree, replicated
from pandfog_model.training.learner import POOLED, SHARED, Learner

MEAN_UNIT = 16.0
"""Batch means are sent in this unit, and variances as logarithms.

That keeps their changes within the secure sum's clipping range.
"""


def shared_vector(learner: Learner) -> Floats:
    """Return the learner's shared layers as one float32 vector."""
    with np.errstate(all="ignore"):  # the caller checks the values
        leaves = [
            _encoded(path, np.asarray(leaf))
            for path, leaf in jax.tree.leaves_with_path(_shared(learner))
        ]
    return np.concatenate([leaf.ravel() for leaf in leaves], dtype=np.float32)


def shared_sizes(learner: Learner) -> tuple[int, int]:
    """Return the number of parameters in the shared vector, and the vector's length."""
    sizes = [sum(leaf.size for leaf in jax.tree.leaves(tree)) for tree in _shared(learner)]
    return sum(sizes[:2]), sum(sizes)


def load_shared(learner: Learner, vector: Floats) -> None:
    """Load a vector from `shared_vector` into the learner."""
    leaves, structure = jax.tree.flatten_with_path(_shared(learner))
    pieces = np.split(vector, np.cumsum([leaf.size for _, leaf in leaves])[:-1])
    values = [
        _decoded(path, piece.reshape(leaf.shape))
        for (path, leaf), piece in zip(leaves, pieces, strict=True)
    ]
    kernels, *normalisation = replicated(jax.tree.unflatten(structure, values))
    learner.state[SHARED]["parameters"] = kernels
    if normalisation:
        learner.state[POOLED]["parameters"], learner.state[POOLED]["statistics"] = normalisation


def _shared(learner: Learner) -> list[Tree]:
    kernels, pooled = learner.state[SHARED]["parameters"], learner.state[POOLED]
    return (
        [kernels]
        if "classifier" in pooled["parameters"]
        else [kernels, pooled["parameters"], pooled["statistics"]]
    )


def _encoded(path: tuple[Any, ...], leaf: Floats) -> Floats:
    return np.log(np.maximum(leaf, 1e-12)) if path[-1].key == "var" else leaf / _unit(path)


def _decoded(path: tuple[Any, ...], leaf: Floats) -> Floats:
    return np.exp(leaf) if path[-1].key == "var" else leaf * _unit(path)


def _unit(path: tuple[Any, ...]) -> np.float32:
    return np.float32(MEAN_UNIT if path[-1].key == "mean" else 1)
