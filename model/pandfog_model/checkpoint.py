"""A training run on disk: one file, replaced whole."""

import io
import zipfile
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from flax import nnx
from pydantic import BaseModel

from pandfog.errors import TrainingError
from pandfog.files import write_whole
from pandfog_model.network import MultiDecoder
from pandfog_model.recipe import Recipe
from pandfog_model.step import Learner, Tree

CHECKPOINT = "checkpoint.npz"


class Run(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    recipe: Recipe
    patients_by_site: dict[str, int]
    data_sha256: str
    started_from: str | None
    """The hash of the bundle that gave the first weights."""
    step: int = 0

    def new_learner(self) -> Learner:
        sites = sorted(self.patients_by_site)
        network = MultiDecoder(self.recipe.network, sites, rngs=nnx.Rngs(self.recipe.training.seed))
        return Learner(network, self.recipe, sites)


def save_checkpoint(folder: Path, run: Run, learner: Learner) -> None:
    write_whole(folder / CHECKPOINT, pack(flatten(learner.state) | {"run": np.array(run.model_dump_json())}))


def load_checkpoint(folder: Path) -> tuple[Run, Learner]:
    try:
        with np.load(folder / CHECKPOINT) as arrays:
            run = Run.model_validate_json(str(arrays["run"]))
            learner = run.new_learner()
            learner.state = jax.tree.map_with_path(
                lambda path, _: jax.numpy.asarray(arrays[_name(path)]), learner.state
            )
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise TrainingError(
            f"{folder} holds no checkpoint that this release can read ({error})",
            "Give the folder that `pandfog train -o` wrote.",
        ) from error
    return run, learner


def flatten(tree: Tree) -> dict[str, Any]:
    return {_name(path): np.asarray(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}


def pack(arrays: dict[str, Any], *, compressed: bool = False) -> bytes:
    buffer = io.BytesIO()
    (np.savez_compressed if compressed else np.savez)(buffer, **arrays)
    return buffer.getvalue()


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
