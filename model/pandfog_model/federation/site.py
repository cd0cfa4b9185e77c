"""What a site does with the coordinator's messages. Its images, and its own layers, stay in this process and folder."""

import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np
from flwr.app import Context, Error, Message, MessageType, RecordDict
from pydantic import BaseModel, ValidationError

from pandfog.errors import PandfogError, TrainingError, explained
from pandfog.image.arrays import Floats
from pandfog.inference.bundle import Archive, Bundle
from pandfog.storage.files import write_whole
from pandfog.storage.ownership import require_replaceable, write_output
from pandfog.xray.classifier import either
from pandfog_model.data.examples import (
    check_batches,
    fingerprint,
    load_examples,
    patients_by_site,
    read_rows,
    training_batches,
)
from pandfog_model.data.records import rows_of
from pandfog_model.federation.plan import CHECK, FINISH, Answer, Order, packed, unpacked
from pandfog_model.federation.secure_sum import RefusalError, masking, update_record
from pandfog_model.federation.sharing import load_shared, shared_sizes, shared_vector
from pandfog_model.recipe import AnyRecipe, Recipe
from pandfog_model.training.checkpoint import (
    Run,
    flatten,
    new_learner,
    pack,
    stored_arrays,
    unflatten,
)
from pandfog_model.training.devices import Tree, replicated, whole_batch
from pandfog_model.training.learner import Learner
from pandfog_model.training.weights import start_from

STATE, MODEL = "site.npz", "model.zip"
OWN_STEPS = 50
NORMALISATION_SHARE, LAST_LAYER_SHARE = 0.12, 0.02
"""Of the schedule. A last layer that is fitted harder forgets the classes that its site seldom sees."""


class Site:
    def __init__(
        self, manifest: Path, folder: Path, say: Callable[[str], None] = lambda line: None
    ) -> None:
        self._manifest, self.folder, self.say = manifest, folder, say
        self._context = Context(0, 0, {}, RecordDict(), {})
        self._trainer: _Trainer | None = None
        self.finished = False
        self.error: PandfogError | None = None
        """What keeps this site from going on. The coordinator learns only that there is something."""

    @property
    def learner(self) -> Learner | None:
        return self._trainer.learner if self._trainer else None

    def answer(self, message: Message) -> Message:
        try:
            if message.metadata.message_type == MessageType.TRAIN:
                return masking(
                    message, self._context, lambda asked, _: self._obey(asked, _Trainer.train)
                )
            if message.metadata.message_type not in (CHECK, FINISH):
                raise RefusalError("it knows no such message")
            finishing = message.metadata.message_type == FINISH
            reply = self._obey(message, _Trainer.finish if finishing else _Trainer.check)
            self.finished = finishing
            return reply
        except RefusalError as error:
            reason = str(error)
        except (ValueError, KeyError, TypeError) as error:  # Flower's own checks of the secure sum
            reason = f"the message does not fit the protocol ({type(error).__name__})"
        except PandfogError as error:
            self.error, reason = error, "it stopped on an error, which its own log names"
        self.say(f"Left out of this round: {reason}")
        return Message(Error(0, reason), reply_to=message)

    def _obey(
        self, message: Message, act: Callable[[_Trainer, Order, Floats], RecordDict]
    ) -> Message:
        text, vector, start = unpacked(message.content)
        try:
            order = Order.model_validate_json(text)
            if not self._trainer or self._trainer.state.run != order.run:
                self._trainer = _Trainer(self._manifest, self.folder, order, start, self.say)
            return Message(act(self._trainer, order, vector), reply_to=message)
        except RefusalError:
            raise
        except ValidationError as error:
            raise TrainingError(
                "The coordinator runs another release", "Install the same one."
            ) from error
        except Exception as error:
            raise explained(error) from error


class _State(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    run: str
    data_sha256: str
    pending: int = 0
    """The last attempt that this site trained in, until it is known to be kept or not."""
    latest: int = 0


class _Trainer:
    def __init__(
        self, manifest: Path, folder: Path, order: Order, start: bytes, say: Callable[[str], None]
    ) -> None:
        self._folder, self._plan, self._say = folder, order.plan, say
        self._recipe = recipe = order.plan.recipe.trained(
            batch=whole_batch(order.plan.recipe.training.batch)
        )
        rows = read_rows(manifest, recipe)
        used, held_out = (
            rows_of("train", rows, manifest),
            [row for row in rows if row.split == "val"],
        )
        self._patients = patients_by_site(used)
        self.learner = new_learner(recipe, sorted(self._patients))
        if (folder / STATE).exists():
            start = self._resume(order)
        elif order.plan.started_from and not start:
            raise RefusalError("it lacks the starting model")
        self._start, first = start, either(start) if start else None
        self._teacher = first if isinstance(first, Bundle) else None
        self._examples = load_examples(used, recipe, self._teacher)
        self._checks = check_batches(
            load_examples(held_out, recipe) if held_out else self._examples, recipe
        )
        data_sha256 = fingerprint(self._examples)
        if not (folder / STATE).exists():
            require_replaceable([folder / MODEL])
            if first:
                start_from(first, self.learner, recipe)
            self.state, self._before = (
                _State(run=order.run, data_sha256=data_sha256),
                _copy(self.learner.state),
            )
            self._save()
        if self.state.data_sha256 != data_sha256:
            raise TrainingError(
                f"{folder} holds a run on other data",
                "Put that data back, or join into a new folder.",
            )
        say(
            f"Joined as {order.site}, with {sum(self._patients.values())} patients, to train {recipe.name}"
        )

    def check(self, order: Order, vector: Floats) -> RecordDict:
        """The loss of these shared layers with this site's own, on its `val` rows, or else its `train` rows."""
        self._take(order, vector, settle=order.attempt != self.state.pending)
        loss = self.learner.loss(self._checks)
        told = loss if math.isfinite(loss) else 1e30
        return packed(
            Answer(loss=told, weight=self._examples.weight, patients=sum(self._patients.values()))
        )

    def train(self, order: Order, vector: Floats) -> RecordDict:
        if (
            order.attempt <= self.state.latest
        ):  # two sums that differ only by one site would give its update away
            raise RefusalError("it has made this attempt before")
        self._take(order, vector, settle=True)
        self._before, number = _copy(self.learner.state), len(order.kept) + 1
        self._say(f"Round {number} of {self._plan.rounds}: training")
        drawn = training_batches(self._examples, self._seeded(order), self._plan.steps_of(number))
        losses = [
            self.learner.step(step, batches, self._plan.held_in(number)) for step, batches in drawn
        ]
        self._say(f"Its loss here was {np.mean(losses):.3f}")
        update, weight = (
            shared_vector(self.learner) - vector,
            min(self._examples.weight, order.weight_cap or math.inf),
        )
        self.state = self.state.model_copy(
            update={"pending": order.attempt, "latest": order.attempt}
        )
        try:
            return update_record(update, len(vector), int(weight))
        except (
            RefusalError
        ):  # the others may keep this attempt, and what went wrong here must not last
            self._settle(kept=False)
            raise
        finally:
            self._save()

    def finish(self, order: Order, vector: Floats) -> RecordDict:
        """Write this site's own bundle: the shared layers, with its last layer or a normalisation fitted to it."""
        from pandfog_model.export.bundle import export

        self._take(order, vector, settle=True)
        self._fit_own_layers(order)
        run = Run(
            recipe=self._plan.recipe,
            patients_by_site=self._patients,
            data_sha256=self.state.data_sha256,
            started_from=self._plan.started_from,
            teacher=self._teacher.sha256 if self._teacher else None,
            step=self._recipe.training.steps,
        )
        remarks = {
            "federation": {"run": order.run, "rounds": self._plan.rounds, "own_layers": order.site}
        }
        bundle = export(run, self.learner, licence=self._plan.licence, remarks=remarks)
        write_bundle(self._folder, bundle, order.run)
        return RecordDict()

    def _fit_own_layers(self, order: Order) -> None:
        """Gently, along the end of the recipe's schedule. They are kept only if they lower this site's loss."""
        steps, before, loss = (
            self._recipe.training.steps,
            _copy(self.learner.state),
            self.learner.loss(self._checks),
        )
        count, share = (
            min(OWN_STEPS, steps),
            NORMALISATION_SHARE if isinstance(self._recipe, Recipe) else LAST_LAYER_SHARE,
        )
        for step, batches in training_batches(
            self._examples, self._seeded(order).pooled(), range(count)
        ):
            self.learner.step(
                steps * (1 - share * (1 - step / count)) - 0.5, batches, ("shared", "statistics")
            )
        if not self.learner.loss(self._checks) < loss:
            self.learner.state = replicated(before)

    def _seeded(self, order: Order) -> AnyRecipe:
        """Each site draws other examples, and so does each attempt."""
        name = f"{self._recipe.training.seed} {order.site} {order.attempt}"
        return self._recipe.trained(seed=int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]))

    def _take(self, order: Order, vector: Floats, *, settle: bool) -> None:
        """Load the shared layers, after undoing what this site learnt in an attempt that was not kept."""
        if len(vector) != shared_sizes(self.learner)[1]:
            raise RefusalError("the shared layers have the wrong shape")
        if settle and self.state.pending:
            self._settle(kept=self.state.pending in order.kept)
        load_shared(self.learner, vector)

    def _settle(self, *, kept: bool) -> None:
        if not kept:
            self.learner.state = replicated(_copy(self._before))
        self.state = self.state.model_copy(update={"pending": 0})

    def _save(self) -> None:
        arrays = flatten({"now": self.learner.state, "before": self._before})
        extra = {
            "state": np.array(self.state.model_dump_json()),
            "start": np.frombuffer(self._start, np.uint8),
        }
        write_whole(self._folder / STATE, pack(arrays | extra))

    def _resume(self, order: Order) -> bytes:
        with stored_arrays(self._folder / STATE) as arrays:
            self.state = _State.model_validate_json(str(arrays["state"]))
            if self.state.run != order.run:
                raise TrainingError(
                    f"{self._folder} holds another federation's run", "Join into a new folder."
                )
            both = unflatten(arrays, dict.fromkeys(("now", "before"), self.learner.state))
            self.learner.state, self._before = both["now"], both["before"]
            return bytes(arrays["start"])


def write_bundle(folder: Path, bundle: Archive[Any], run: str) -> None:
    """One that this very run exported before is ours, with or without a record of its hash."""
    write_output(
        folder / MODEL, bundle.content, lambda earlier: run.encode() in earlier.read_bytes()
    )


def _copy(tree: Tree) -> Tree:
    """A step writes over its own arrays."""
    return jax.tree.map(np.array, tree)
