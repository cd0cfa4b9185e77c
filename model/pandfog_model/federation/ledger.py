"""The coordinator's checkpoint: the shared layers, and the outcome of every attempt."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self
from uuid import uuid4

import numpy as np
from pydantic import BaseModel, Field

from pandfog.errors import TrainingError
from pandfog.image.arrays import Floats
from pandfog.storage.files import write_whole
from pandfog_model.data.records import write_records
from pandfog_model.federation.plan import Plan
from pandfog_model.training.checkpoint import pack, stored_arrays
from pandfog_model.training.upgrade import as_before

LEDGER, ROUNDS = "federation.npz", "rounds.csv"


class Attempt(BaseModel, frozen=True):
    """One attempt at a round. `number` counts all attempts, and `round` only kept ones."""

    number: int
    round: int
    outcome: str
    loss: float | None
    seconds: float
    sites: list[str]

    @property
    def kept(self) -> bool:
        return self.outcome == "kept"

    def line(self, rounds: int) -> str:
        """Describe the attempt in one line of progress output."""
        loss = "" if self.loss is None else f" Loss {self.loss:.3f}."
        sites = f" Sites: {', '.join(self.sites)}." if self.sites else ""
        return f"Round {self.round} of {rounds} {self.outcome}.{loss}{sites} {self.seconds:.0f} s"


class History(BaseModel):
    """The state of a federation, apart from its weights."""

    format_version: Literal[1, 2] = 2
    """Version 1 has the same fields, and was written before the built-in recipes last changed."""
    run: str = Field(default_factory=lambda: uuid4().hex)
    plan: Plan
    latest: int = 0
    """The number of the last attempt that was started."""
    attempts: list[Attempt] = []
    patients: dict[str, int] = {}
    finished: list[str] = []
    """The sites that have written their own bundles."""

    @property
    def kept(self) -> list[int]:
        """The numbers of the attempts that were kept."""
        return [attempt.number for attempt in self.attempts if attempt.kept]


@dataclass
class Ledger:
    """The history, shared layers and momentum after the last kept round, saved on every change."""

    folder: Path
    history: History
    vector: Floats
    velocity: Floats

    @staticmethod
    def is_in(folder: Path) -> bool:
        return (folder / LEDGER).exists()

    @staticmethod
    def plan_for(folder: Path, wanted: Plan) -> Plan:
        """Return the wanted plan, as the release that began the federation in `folder` read it."""
        if not Ledger.is_in(folder):
            return wanted
        with stored_arrays(folder / LEDGER) as arrays:
            history = History.model_validate_json(str(arrays["history"]))
        return as_before(wanted, history.plan) if history.format_version == 1 else wanted

    @classmethod
    def open(cls, folder: Path, plan: Plan, first: Floats) -> Self:
        """Load the ledger in `folder`, or create one with `first` as its shared layers.

        Raises:
            TrainingError: If the stored ledger can't be read, or has another plan.
        """
        if not cls.is_in(folder):
            return cls(folder, History(plan=plan), first, np.zeros_like(first))._save()
        with stored_arrays(folder / LEDGER) as arrays:
            ledger = cls(
                folder,
                History.model_validate_json(str(arrays["history"])),
                arrays["vector"],
                arrays["velocity"],
            )
        if ledger.history.plan != plan:
            raise TrainingError(
                f"{folder} holds a federation with another recipe, starting model or other options",
                "Repeat its command to resume it, or use a new folder.",
            )
        return ledger

    @property
    def has_rounds_left(self) -> bool:
        return len(self.history.kept) < self.history.plan.rounds

    def begin(self) -> int:
        """Return the next attempt's number, saving it first so that none is used twice."""
        self.history.latest += 1
        return self._save().history.latest

    def record(self, attempt: Attempt, state: tuple[Floats, Floats] | None) -> None:
        """Save an attempt, with the new vector and velocity in `state` if it was kept.

        Without a `state`, the old vector stays and the velocity is reset to zero.
        """
        self.history.attempts.append(attempt)
        self.vector, self.velocity = state or (self.vector, np.zeros_like(self.vector))
        self._save()
        rows = (a.model_dump() | {"sites": " ".join(a.sites)} for a in self.history.attempts)
        write_records(self.folder / ROUNDS, rows, Attempt.model_fields)

    def finish(self, sites: Iterable[str]) -> None:
        """Record that these sites have written their own bundles."""
        self.history.finished = sorted({*self.history.finished, *sites})
        self._save()

    def _save(self) -> Self:
        history = np.array(self.history.model_dump_json())
        write_whole(
            self.folder / LEDGER,
            pack({"history": history, "vector": self.vector, "velocity": self.velocity}),
        )
        return self
