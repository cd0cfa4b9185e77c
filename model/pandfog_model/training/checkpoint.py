"""Checkpoints. A training run is stored in one file, which is replaced atomically."""

import io
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from flax import nnx
from pydantic import BaseModel

from pandfog import NO_LICENCE
from pandfog.errors import TrainingError
from pandfog.storage.files import write_whole
from pandfog_model.networks.anatomy import AnatomyNetwork
from pandfog_model.networks.imagenet import load_imagenet
from pandfog_model.networks.lobes import LobeNetwork
from pandfog_model.networks.multi_decoder import MultiDecoder
from pandfog_model.networks.squeezenet import SqueezeNet
from pandfog_model.recipe import AnyRecipe, ClassifierRecipe, LobeRecipe
from pandfog_model.training.devices import Tree, replicated
from pandfog_model.training.learner import Learner

CHECKPOINT = "checkpoint.npz"


class Run(BaseModel, frozen=True):
    """What a training run was started with, and the step that it has reached."""

    format_version: Literal[2, 3] = 3
    """Version 2 has no `licence`, and was written before the built-in recipes last changed."""
    recipe: AnyRecipe
    patients_by_site: dict[str, int]
    data_sha256: str
    started_from: str | None
    """The hash of the bundle that gave the first weights."""
    teacher: str | None
    licence: str = NO_LICENCE
    """That of the starting model, which the trained one inherits."""
    step: int = 0

    def new_learner(self, *, pretrained: bool = False) -> Learner:
        return new_learner(self.recipe, sorted(self.patients_by_site), pretrained=pretrained)


def new_learner(
    recipe: AnyRecipe, sites: Sequence[str] = (), *, pretrained: bool = False
) -> Learner:
    """Build the recipe's network and optimiser, with random weights.

    Args:
        recipe: The recipe, whose seed determines the weights.
        sites: The sites that get their own normalisation and ancillary path in site steps.
        pretrained: Whether to load the encoder's ImageNet weights, if the recipe names any.
    """
    rngs = nnx.Rngs(recipe.training.seed)
    if isinstance(recipe, ClassifierRecipe):
        return Learner(SqueezeNet(rngs=rngs), recipe.training, ())
    if isinstance(recipe, LobeRecipe):
        return Learner(LobeNetwork(recipe.network, rngs=rngs), recipe.training, ())
    if recipe.network.task == "anatomy":
        return Learner(AnatomyNetwork(recipe.network, rngs=rngs), recipe.training, ())
    network = MultiDecoder(recipe.network, rngs=rngs)
    if pretrained and recipe.network.pretrained:
        load_imagenet(network.encoder, recipe.network.pretrained)
    return Learner(network, recipe.training, sites)


def save_checkpoint(folder: Path, run: Run, learner: Learner) -> None:
    write_whole(
        folder / CHECKPOINT, pack(flatten(learner.state) | {"run": np.array(run.model_dump_json())})
    )


def load_checkpoint(folder: Path) -> tuple[Run, Learner]:
    """Restore the run and its learner from the checkpoint in `folder`."""
    with stored_arrays(folder / CHECKPOINT) as arrays:
        run = Run.model_validate_json(str(arrays["run"]))
        learner = run.new_learner()
        learner.state = unflatten(arrays, learner.state)
    return run, learner


def stored_run(folder: Path) -> Run | None:
    """Return the run that `folder` holds, if it has a checkpoint."""
    if not (folder / CHECKPOINT).exists():
        return None
    with stored_arrays(folder / CHECKPOINT) as arrays:
        return Run.model_validate_json(str(arrays["run"]))


@contextmanager
def stored_arrays(path: Path) -> Iterator[Mapping[str, Any]]:
    """Open an `.npz` file. An error in reading it, here or in the block, is a `TrainingError`."""
    try:
        with np.load(path) as arrays:
            yield arrays
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise TrainingError(
            f"{path.parent} holds no checkpoint that this release can read ({error})",
            "Give the folder that `pandfog train -o` wrote. A federation needs no export: "
            "it writes each model.zip.",
        ) from error


def flatten(tree: Tree) -> dict[str, Any]:
    """Return a tree's leaves as NumPy arrays, keyed by their paths."""
    return {name_of(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def unflatten(arrays: Mapping[str, Any], like: Tree) -> Tree:
    """Rebuild a tree with the structure of `like` from `flatten`'s arrays, on every device."""
    return replicated(jax.tree.map_with_path(lambda path, _: arrays[name_of(path)], like))


def pack(arrays: dict[str, Any], *, compressed: bool = False) -> bytes:
    """Return the content of an `.npz` file that holds the arrays."""
    buffer = io.BytesIO()
    (np.savez_compressed if compressed else np.savez)(buffer, **arrays)
    return buffer.getvalue()


def name_of(path: tuple[Any, ...]) -> str:
    """Return a leaf's path as a string, with slashes between the keys."""
    return jax.tree_util.keystr(path, simple=True, separator="/")
