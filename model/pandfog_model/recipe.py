"""A recipe names a network, its preprocessing and how to train it."""

import tomllib
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError, model_validator

from pandfog.errors import SettingsError, first_problem
from pandfog.preprocess import Preprocessing

Share = Annotated[float, Field(ge=0, le=1)]


class NetworkConfig(BaseModel, frozen=True, extra="forbid"):
    widths: tuple[PositiveInt, ...] = Field(min_length=2)
    """Channels at half resolution, a quarter, and so on."""


class TrainingConfig(BaseModel, frozen=True, extra="forbid"):
    steps: PositiveInt
    batch: PositiveInt
    crop: PositiveInt
    seed: NonNegativeInt
    learning_rate: PositiveFloat
    weight_decay: Share
    site_share: tuple[Share, Share]
    interaction_weight: Share
    synthetic_share: Share


class Recipe(BaseModel, frozen=True, extra="forbid"):
    name: str
    preprocessing: Preprocessing
    network: NetworkConfig
    training: TrainingConfig

    @model_validator(mode="after")
    def _sizes_fit_the_network(self) -> Self:
        stride = 2 ** len(self.network.widths)
        if self.preprocessing.side_multiple % stride or self.training.crop % stride:
            raise ValueError(f"preprocessing.side_multiple and training.crop must be multiples of {stride}")
        return self

    def with_steps(self, steps: int) -> Self:
        return self.model_copy(update={"training": self.training.model_copy(update={"steps": steps})})


def load_recipe(name_or_path: str) -> Recipe:
    """Read a built-in recipe by its name, or a TOML file by its path."""
    built_in = {f.name.removesuffix(".toml"): f for f in (files(__package__) / "recipes").iterdir()}
    fix = f"Name a built-in recipe ({', '.join(sorted(built_in))}), or start your own from a copy of one."
    try:
        text = built_in.get(name_or_path, Path(name_or_path)).read_text(encoding="utf-8-sig")
        return Recipe.model_validate(tomllib.loads(text))
    except ValidationError as error:
        raise SettingsError(f"Recipe {name_or_path}: {first_problem(error)}", fix) from error
    except (OSError, ValueError) as error:
        raise SettingsError(f"Recipe {name_or_path} can't be read ({error})", fix) from error
