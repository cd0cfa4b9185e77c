"""One training step, for `pandfog train` and for a site of a federation alike."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any, Literal
from urllib.parse import quote

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.typing import DTypeLike

from pandfog_model.data.examples import Batches
from pandfog_model.networks.anatomy import AnatomyNetwork
from pandfog_model.networks.lobes import LobeNetwork
from pandfog_model.recipe import DescentConfig, TrainingConfig
from pandfog_model.training.devices import Tree, replicated, spread
from pandfog_model.training.objectives import (
    ANCILLARY,
    GLOBAL,
    JOINT,
    UNGATED,
    AnatomyObjective,
    ClassificationObjective,
    LobeObjective,
    SegmentationObjective,
)

SHARED, POOLED = "shared", "pooled"
OWN_LAYERS = nnx.Any(*map(nnx.PathContains, ("norm", "ancillary", "classifier")))
WARM_UP_SHARE = 0.03

Held = Literal["statistics", "own", "shared"]
Objective = Callable[[Any, Any, str], tuple[jax.Array, jax.Array]]


def part_of(site: str | None) -> str:
    """Return the key in `Learner.state` of a site's variables, or of the pooled ones for None."""
    return POOLED if site is None else f"site:{quote(site, safe='')}"


class Learner:
    """Holds a network's variables and optimiser state, and trains them one step at a time.

    `state` is divided into parts, after the PANDFOG paper (docs/papers.md):

        `SHARED` holds the kernels of the encoder and the global decoder.
        Each site's part holds its normalisation of those layers, and its ancillary path.
        `POOLED` holds a normalisation fitted to all sites together, for use at an unseen site. For
            a classifier, it holds the last layer.

    A step updates only the shared part and the parts of its batches. Each part has its own
    optimiser state, because a single optimiser's momentum would keep moving the others.
    """

    def __init__(
        self,
        network: nnx.Module,
        config: DescentConfig,
        sites: Sequence[str],
        dtype: DTypeLike | None = None,
    ) -> None:
        """Take the initial variables from `network`.

        Convolutions run in `dtype`, which defaults to float32 on a CPU and bfloat16 elsewhere.
        Weights and losses are always float32.
        """
        self._config, self._optimizer = config, _Optimizer(config.optimizer, config.weight_decay)
        on_cpu = jax.default_backend() == "cpu"
        dtype = dtype or (jnp.float32 if on_cpu else jnp.bfloat16)
        l2_weight = 0 if config.optimizer == "muon" else config.weight_decay
        self._objective: Objective = ClassificationObjective(l2_weight, dtype)
        self._site_goals: tuple[str, ...] = ()
        if isinstance(network, AnatomyNetwork):
            self._objective = AnatomyObjective(l2_weight)
        elif isinstance(network, LobeNetwork):
            self._objective = LobeObjective(l2_weight)
        elif isinstance(config, TrainingConfig):
            self._objective = SegmentationObjective(
                config.loss, config.interaction_weight, l2_weight
            )
            self._site_goals = (JOINT,) if config.updates == "joint" else (ANCILLARY, GLOBAL)
        self._served_graph = nnx.graphdef(_in_mode(network, use_running_average=True))
        self._graphs = {
            held: nnx.graphdef(
                _in_mode(network, use_running_average=held, regrouped=on_cpu, dtype=dtype)
            )
            for held in (False, True)
        }
        statistics, own, shared = map(
            nnx.to_pure_dict, nnx.state(network, nnx.BatchStat, OWN_LAYERS, ...)
        )
        self._idle = replicated(
            [{k: v for k, v in tree.items() if k == "ancillary"} for tree in (statistics, own)]
        )
        site_goals = (
            self._site_goals
            if isinstance(config, TrainingConfig) and any(config.site_share)
            else ()
        )
        parts = {
            SHARED: self._part(shared, {}, (UNGATED, *site_goals)),
            POOLED: self._part(_exported(own), _exported(statistics), (UNGATED,)),
            **{
                part_of(site): self._part(own, statistics, site_goals)
                for site in sites
                if site_goals
            },
        }
        self.state: dict[str, Tree] = replicated(parts)

    def _part(self, parameters: Tree, statistics: Tree, goals: Sequence[str]) -> Tree:
        moments = {
            _moments_of(goal): _init_optimizer(self._optimizer, parameters) for goal in goals
        }
        return {"parameters": parameters, "statistics": statistics, "moments": moments}

    def step(self, step: float, batches: Batches, held: Collection[Held] = ()) -> float:
        """Take one training step, and return the loss of the global decoder or the classifier.

        Args:
            step: The position in the learning-rate schedule, counting from 0.
            batches: One pooled batch under the key None, or a batch for each of some sites.
            held: What to freeze: the "shared" parameters, each part's "own" parameters, or the
                normalisation "statistics". With the last, a pooled batch is normalised as in
                serving.
        """
        progress = (step + 0.5) / self._config.steps
        share = min(
            progress / WARM_UP_SHARE, 1.0, (1 - progress) / max(self._config.decay_share, 1e-9)
        )
        rate = share * self._config.learning_rate
        graph = self._graphs["statistics" in held and None in batches]
        on_devices = {part_of(site): spread(batch) for site, batch in batches.items()}
        for goal in (UNGATED,) if None in batches else self._site_goals:
            total, losses = None, []
            for key, batch in on_devices.items():
                part = self.state[key]
                parameters = self.state[SHARED]["parameters"], part["parameters"]
                (shared, own), (loss, part["statistics"]) = _gradients(
                    parameters, part["statistics"], self._idle, batch, graph, self._objective, goal
                )
                if "own" not in held:
                    self._update(part, own, goal, rate)
                total = shared if total is None else optax.tree.add(total, shared)
                losses.append(loss)
            if "shared" not in held:
                self._update(self.state[SHARED], total, goal, rate)
        return fmean(map(float, losses))

    def loss(self, batches: Iterable[Tree]) -> float:
        """Return the mean loss of the pooled network in inference mode."""
        parameters = self.state[SHARED]["parameters"], self.state[POOLED]["parameters"]
        fixed = parameters, self.state[POOLED]["statistics"], self._idle
        return fmean(
            float(
                _loss(*fixed, replicated(batch), self._graphs[True], self._objective, UNGATED)[1][0]
            )
            for batch in batches
        )

    def network(self, site: str | None = None) -> Any:
        """Return the network in inference mode, with the pooled normalisation or a site's."""
        part = self.state[part_of(site)]
        parameters = self.state[SHARED]["parameters"], part["parameters"]
        return _merge(self._served_graph, parameters, part["statistics"], self._idle)

    def _update(self, part: Tree, gradients: Tree, goal: str, rate: float) -> None:
        moments, name = part["moments"], _moments_of(goal)
        part["parameters"], moments[name] = _optimizer_step(
            self._optimizer, part["parameters"], moments[name], gradients, rate
        )


@dataclass(frozen=True)
class _Optimizer:
    """An optimiser's settings, without the learning rate.

    Runs that differ only in their learning rate can therefore share compiled code.
    """

    name: str
    weight_decay: float

    def build(self) -> optax.GradientTransformation:
        """Build it with a rate of 1. Muon updates and decays the kernels; Adam takes the rest."""
        if self.name != "muon":
            return optax.adam(1.0) if self.name == "adam" else optax.sgd(1.0, momentum=0.9)
        muon = optax.contrib.muon(
            1.0,
            beta=0.9,
            weight_decay=self.weight_decay,
            consistent_rms=0.2,
            muon_weight_dimension_numbers=partial(jax.tree.map, _as_matrix),
        )
        return optax.chain(optax.clip_by_global_norm(2.0), muon)


def _as_matrix(parameter: jax.Array) -> optax.contrib.MuonDimensionNumbers | None:
    """Say how Muon reads a convolution's kernel as a matrix. Other parameters get None."""
    *inputs, outputs = range(max(1, parameter.ndim))
    return optax.contrib.MuonDimensionNumbers(tuple(inputs), outputs) if outputs >= 3 else None


@partial(jax.jit, static_argnums=0)
def _init_optimizer(optimizer: _Optimizer, parameters: Tree) -> Tree:
    return optimizer.build().init(parameters)


@partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
def _optimizer_step(
    optimizer: _Optimizer, parameters: Tree, moments: Tree, gradients: Tree, rate: float
) -> tuple[Tree, Tree]:
    updates, moments = optimizer.build().update(gradients, moments, parameters)
    return optax.apply_updates(parameters, optax.tree.scale(rate, updates)), moments


def _total_loss(
    parameters: Tree,
    statistics: Tree,
    idle: Tree,
    batch: Tree,
    graph: nnx.GraphDef[Any],
    objective: Objective,
    goal: str,
) -> tuple[jax.Array, Tree]:
    """Return the objective, paired with the task loss and the updated batch statistics."""
    network = _merge(graph, parameters, statistics, idle)
    total, own = objective(network, batch, goal)
    updated = nnx.to_pure_dict(nnx.state(network, nnx.BatchStat))
    return total, (own, {name: updated[name] for name in statistics})


_STATIC = ("graph", "objective", "goal")
_loss = jax.jit(_total_loss, static_argnames=_STATIC)
_gradients = jax.jit(jax.grad(_total_loss, has_aux=True), static_argnames=_STATIC)


def _merge(graph: nnx.GraphDef[Any], parameters: Tree, statistics: Tree, idle: Tree) -> Any:
    """Assemble a network. `idle` fills in the ancillary path for a part that has none."""
    (shared, own), (idle_statistics, idle_parameters) = parameters, idle
    return nnx.merge(graph, shared, idle_parameters | own, idle_statistics | statistics, copy=True)


def _in_mode(network: nnx.Module, **attributes: object) -> nnx.Module:
    """Return a copy of the network with these attributes set on every layer that has them."""
    network = nnx.clone(network)
    network.set_attributes(raise_if_not_found=False, **attributes)  # type: ignore[arg-type]
    return network


def _moments_of(goal: str) -> str:
    """Return the name of the optimiser state that a goal uses.

    The ancillary update has its own state, or momentum would make it move the global decoder.
    """
    return ANCILLARY if goal == ANCILLARY else GLOBAL


def _exported(tree: Tree) -> Tree:
    """Return the tree without the ancillary path."""
    return {name: branch for name, branch in tree.items() if name != "ancillary"}
