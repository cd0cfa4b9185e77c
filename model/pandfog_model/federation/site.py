"""A site's handling of the coordinator's messages.

The site's images and its own layers never leave this process and its folder.
"""

import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import jax
import numpy as np
from flwr.app import Context, Error, Message, MessageType, RecordDict
from pydantic import BaseModel, ValidationError

from pandfog.errors import PandfogError, TrainingError, explained
from pandfog.image.arrays import Floats
from pandfog.inference.bundle import Bundle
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
from pandfog_model.data.records import train_and_val_rows
from pandfog_model.federation.plan import CHECK, FINISH, Answer, Order, Plan, packed, unpacked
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
"""The share of the learning-rate schedule's end over which a site's own layers are fitted.

A last layer that is fitted harder forgets the classes that its site seldom sees.
"""


class Site:
    """A participant in a federation. It trains on `manifest` and keeps its state in `folder`."""

    def __init__(
        self, manifest: Path, folder: Path, say: Callable[[str], None] = lambda line: None
    ) -> None:
        self._manifest, self.folder, self.say = manifest, folder, say
        self._context = Context(0, 0, {}, RecordDict(), {})
        self._trainer: _Trainer | None = None
        self.finished = False
        self.error: PandfogError | None = None
        """The error that stopped this site. The coordinator is told only that there was one."""

    @property
    def learner(self) -> Learner | None:
        """The site's learner, or None before the first order has arrived."""
        return self._trainer.learner if self._trainer else None

    def answer(self, message: Message) -> Message:
        """Reply to a message from the coordinator. A refusal or failure becomes an error reply."""
        try:
            if message.metadata.message_type == MessageType.TRAIN:
                return masking(
                    message, self._context, lambda asked, _: self._handle(asked, _Trainer.train)
                )
            if message.metadata.message_type not in (CHECK, FINISH):
                raise RefusalError("it knows no such message")
            finishing = message.metadata.message_type == FINISH
            reply = self._handle(message, _Trainer.finish if finishing else _Trainer.check)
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

    def _handle(
        self, message: Message, handler: Callable[[_Trainer, Order, Floats], RecordDict]
    ) -> Message:
        """Pass a message's order to `handler`, loading the data first if the run is new."""
        text, vector, start = unpacked(message.content)
        try:
            order = Order.model_validate_json(text)
            if not self._trainer or self._trainer.state.run != order.run:
                self._trainer = _Trainer(self._manifest, self.folder, order, start, self.say)
            return Message(handler(self._trainer, order, vector), reply_to=message)
        except RefusalError:
            raise
        except ValidationError as error:
            raise TrainingError(
                "The coordinator runs another release", "Install the same one."
            ) from error
        except Exception as error:
            raise explained(error) from error


class _State(BaseModel, frozen=True):
    """The part of a site's checkpoint that is not weights. `latest` is its last attempt."""

    format_version: Literal[1] = 1
    run: str
    data_sha256: str
    pending: int = 0
    """The last attempt that this site trained in, until it is known to be kept or not."""
    latest: int = 0


class _Trainer:
    """A site's data, learner and checkpoint for one federated run."""

    def __init__(
        self, manifest: Path, folder: Path, order: Order, start: bytes, say: Callable[[str], None]
    ) -> None:
        self._folder, self._plan, self._say = folder, order.plan, say
        self._recipe = recipe = order.plan.recipe.trained(
            batch=whole_batch(order.plan.recipe.training.batch)
        )
        used, held_out = train_and_val_rows(read_rows(manifest, recipe), manifest)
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
            self.state = _State(run=order.run, data_sha256=data_sha256)
            self._before = _copy(self.learner.state)
            self._save()
        if self.state.data_sha256 != data_sha256:
            raise TrainingError(
                f"{folder} holds a run on other data",
                "Put that data back, or join into a new folder.",
            )
        say(
            f"Joined as {order.site}, with {sum(self._patients.values())} patients, "
            f"to train {recipe.name}"
        )

    def check(self, order: Order, vector: Floats) -> RecordDict:
        """Report the loss of these shared layers combined with the site's own layers.

        It is measured on the site's `val` rows, or on its `train` rows if it has none.
        """
        self._load_shared(order, vector, settle=order.attempt != self.state.pending)
        loss = self.learner.loss(self._checks)
        reported = loss if math.isfinite(loss) else 1e30
        return packed(
            Answer(
                loss=reported, weight=self._examples.weight, patients=sum(self._patients.values())
            )
        )

    def train(self, order: Order, vector: Floats) -> RecordDict:
        """Train for one round from these shared layers, and return the update to them."""
        # Two sums that differ by only one site would reveal that site's update.
        if order.attempt <= self.state.latest:
            raise RefusalError("it has made this attempt before")
        self._load_shared(order, vector, settle=True)
        self._before, number = _copy(self.learner.state), len(order.kept) + 1
        self._say(f"Round {number} of {self._plan.rounds}: training")
        drawn = training_batches(self._examples, self._seeded(order), self._plan.steps_of(number))
        losses = [
            self.learner.step(step, batches, self._plan.held_in(number)) for step, batches in drawn
        ]
        self._say(f"Its loss here was {np.mean(losses):.3f}")
        update = shared_vector(self.learner) - vector
        weight = min(self._examples.weight, order.weight_cap or math.inf)
        self.state = self.state.model_copy(
            update={"pending": order.attempt, "latest": order.attempt}
        )
        try:
            return update_record(update, len(vector), int(weight))
        except RefusalError:
            # The other sites may keep this attempt, so undo what went wrong here now.
            self._settle(kept=False)
            raise
        finally:
            self._save()

    def finish(self, order: Order, vector: Floats) -> RecordDict:
        """Write the site's bundle: the shared layers, with its own last layer or normalisation."""

        self._load_shared(order, vector, settle=True)
        self._fit_own_layers(order)
        run = Run(
            recipe=self._plan.recipe,
            patients_by_site=self._patients,
            data_sha256=self.state.data_sha256,
            started_from=self._plan.started_from,
            teacher=self._teacher.sha256 if self._teacher else None,
            step=self._recipe.training.steps,
        )
        write_bundle(self._folder, run, self.learner, self._plan, run_id=order.run, site=order.site)
        return RecordDict()

    def _fit_own_layers(self, order: Order) -> None:
        """Fine-tune the site's own layers at the low rates at the end of the schedule.

        The result is kept only if it lowers the site's loss.
        """
        before, loss = _copy(self.learner.state), self.learner.loss(self._checks)
        steps = self._recipe.training.steps
        count = min(OWN_STEPS, steps)
        share = NORMALISATION_SHARE if isinstance(self._recipe, Recipe) else LAST_LAYER_SHARE
        for step, batches in training_batches(
            self._examples, self._seeded(order).pooled(), range(count)
        ):
            self.learner.step(
                steps * (1 - share * (1 - step / count)) - 0.5, batches, ("shared", "statistics")
            )
        if not self.learner.loss(self._checks) < loss:
            self.learner.state = replicated(before)

    def _seeded(self, order: Order) -> AnyRecipe:
        """Return the recipe with a seed that differs for each site and each attempt."""
        name = f"{self._recipe.training.seed} {order.site} {order.attempt}"
        return self._recipe.trained(seed=int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]))

    def _load_shared(self, order: Order, vector: Floats, *, settle: bool) -> None:
        """Load the shared layers. With `settle`, first undo an attempt that was not kept."""
        if len(vector) != shared_sizes(self.learner)[1]:
            raise RefusalError("the shared layers have the wrong shape")
        if settle and self.state.pending:
            self._settle(kept=self.state.pending in order.kept)
        load_shared(self.learner, vector)

    def _settle(self, *, kept: bool) -> None:
        """Resolve the pending attempt, and restore the earlier state if it was not kept."""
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
        """Restore the site's checkpoint, and return the starting bundle that it holds."""
        with stored_arrays(self._folder / STATE) as arrays:
            self.state = _State.model_validate_json(str(arrays["state"]))
            if self.state.run != order.run:
                raise TrainingError(
                    f"{self._folder} holds another federation's run", "Join into a new folder."
                )
            both = unflatten(arrays, dict.fromkeys(("now", "before"), self.learner.state))
            self.learner.state, self._before = both["now"], both["before"]
            return bytes(arrays["start"])


def write_bundle(
    folder: Path, run: Run, learner: Learner, plan: Plan, *, run_id: str, site: str | None
) -> None:
    """Export a federation's result into `folder`.

    `site` is the site whose own layers the bundle holds, or None for the shared bundle. A bundle
    that the same run exported earlier is replaced, even if there is no record of its hash.
    """
    from pandfog_model.export.bundle import export

    remarks = {"federation": {"run": run_id, "rounds": plan.rounds, "own_layers": site}}
    bundle = export(run, learner, licence=plan.licence, remarks=remarks)
    write_output(
        folder / MODEL, bundle.content, lambda earlier: run_id.encode() in earlier.read_bytes()
    )


def _copy(tree: Tree) -> Tree:
    """Copy a tree to host memory, because a training step overwrites its arrays in place."""
    return jax.tree.map(np.array, tree)
