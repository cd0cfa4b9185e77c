"""What the coordinator and the sites say to each other."""

from typing import Literal, Self

import numpy as np
from flwr.app import ConfigRecord, RecordDict
from pydantic import BaseModel, Field, PositiveInt, model_validator

from pandfog.image.arrays import Floats
from pandfog_model.recipe import AnyRecipe, ClassifierRecipe
from pandfog_model.training.learner import Held

FEWEST_SITES = 3
"""With two, each could take its own update from the sum and have the other's."""
CHECK, FINISH = "evaluate.default", "query.default"
RECORD = "pandfog"


class Plan(BaseModel, frozen=True, extra="forbid"):
    recipe: AnyRecipe
    """Its `steps` are those of one site that trains in every round."""
    rounds: PositiveInt
    fraction: float = Field(1, gt=0, le=1)
    started_from: str | None = None
    licence: str = "unspecified"

    @model_validator(mode="after")
    def _rounds_have_steps(self) -> Self:
        if self.rounds > self.recipe.training.steps:
            raise ValueError("there are more rounds than steps")
        return self

    def steps_of(self, round_number: int) -> range:
        """Rounds count from 1, and steps from 0."""
        steps = self.recipe.training.steps
        return range((round_number - 1) * steps // self.rounds, round_number * steps // self.rounds)

    def held_in(self, round_number: int) -> tuple[Held, ...]:
        """What sites would pull apart, so that no average of their shared layers suits any of them.

        A classifier's last layer stays as all sites began it, and is fitted at the end (FedBABU: Oh et al. 2022).
        Normalisation by each batch leans on one site's mean and variance, so the second half of the rounds holds their
        average fixed (FixBN: Zhong et al. 2023). A starting model's are held throughout.
        """
        if isinstance(self.recipe, ClassifierRecipe):
            return ("own",)
        return ("statistics",) if self.started_from or round_number > (self.rounds + 1) // 2 else ()


class Order(BaseModel, frozen=True):
    """Comes with every message, so that a site that was away needs nothing else."""

    format_version: Literal[1] = 1
    run: str
    plan: Plan
    site: str
    attempt: int
    """Counts every try at a round, and never repeats. It is 0 between them."""
    kept: list[int]
    """The attempts that became rounds."""
    weight_cap: PositiveInt | None = None
    """No site has more than half of the say, or the mean would be nearly its own update."""


class Answer(BaseModel, frozen=True, extra="forbid"):
    """All that a site tells the coordinator in the clear."""

    loss: float
    weight: PositiveInt
    patients: PositiveInt


def packed(text: BaseModel, vector: Floats | None = None, start: bytes = b"") -> RecordDict:
    values = b"" if vector is None else vector.astype("<f4").tobytes()
    return RecordDict(
        {RECORD: ConfigRecord({"json": text.model_dump_json(), "vector": values, "start": start})}
    )


def unpacked(content: RecordDict) -> tuple[str, Floats, bytes]:
    text, values, start = (
        content.config_records[RECORD][key] for key in ("json", "vector", "start")
    )
    assert isinstance(values, bytes)
    assert isinstance(start, bytes)
    return str(text), np.frombuffer(values, "<f4"), start
