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
from pandfog_model.recipe import DescentConfig, TrainingConfig
from pandfog_model.training.devices import Tree, replicated, spread
from pandfog_model.training.objectives import (
    ANCILLARY,
    GLOBAL,
    JOINT,
    UNGATED,
    Classifying,
    Outlining,
)

SHARED, POOLED = "shared", "pooled"
OWN_LAYERS = nnx.Any(*map(nnx.PathContains, ("norm", "ancillary", "classifier")))
WARM_UP_SHARE = 0.03

Held = Literal["statistics", "own", "shared"]
Objective = Callable[[Any, Any, str], tuple[jax.Array, jax.Array]]


def part_of(site: str | None) -> str:
    return POOLED if site is None else f"site:{quote(site, safe='')}"


class Learner:
    """A network's variables and its optimiser's, in parts.

    `SHARED` is the kernels of the encoder and the global decoder. Each site has their normalisation and an ancillary
    path of its own. `POOLED` is a normalisation fitted to all sites together, for a site never seen; of a classifier,
    it is the last layer. A step moves the shared part and those of its batches. The rest stand still, where one
    optimiser's momentum would drift them.
    """

    def __init__(
        self,
        network: nnx.Module,
        config: DescentConfig,
        sites: Sequence[str],
        dtype: DTypeLike | None = None,
    ) -> None:
        """Convolutions run in `dtype`: bfloat16 on a GPU, if not given. Weights and losses are always float32."""
        self._config, self._optimizer = config, _Optimizer(config.optimizer, config.weight_decay)
        on_cpu = jax.default_backend() == "cpu"
        dtype = dtype or (jnp.float32 if on_cpu else jnp.bfloat16)
        l2_weight = 0 if config.optimizer == "muon" else config.weight_decay
        self._objective: Objective = Classifying(l2_weight, dtype)
        self._site_goals: tuple[str, ...] = ()
        if isinstance(config, TrainingConfig):
            self._objective = Outlining(config.loss, config.interaction_weight, l2_weight, dtype)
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
        moments = {_moments_of(goal): _begin_descent(self._optimizer, parameters) for goal in goals}
        return {"parameters": parameters, "statistics": statistics, "moments": moments}

    def step(self, step: float, batches: Batches, held: Collection[Held] = ()) -> float:
        """Learn from a pooled batch, under None, or from a batch of each of some sites. Returns the global loss.

        What is `held` does not move. With "statistics", a pooled batch is normalised as in serving.
        """
        progress = (step + 0.5) / self._config.steps
        share = min(
            progress / WARM_UP_SHARE, 1.0, (1 - progress) / max(self._config.decay_share, 1e-9)
        )
        rate, graph = (
            share * self._config.learning_rate,
            self._graphs["statistics" in held and None in batches],
        )
        on_devices = {part_of(site): spread(batch) for site, batch in batches.items()}
        for goal in (UNGATED,) if None in batches else self._site_goals:
            total, losses = None, []
            for key, batch in on_devices.items():
                part = self.state[key]
                moving = self.state[SHARED]["parameters"], part["parameters"]
                (shared, own), (loss, part["statistics"]) = _gradients(
                    moving, part["statistics"], self._idle, batch, graph, self._objective, goal
                )
                if "own" not in held:
                    self._move(part, own, goal, rate)
                total = shared if total is None else optax.tree.add(total, shared)
                losses.append(loss)
            if "shared" not in held:
                self._move(self.state[SHARED], total, goal, rate)
        return fmean(map(float, losses))

    def loss(self, batches: Iterable[Tree]) -> float:
        """The mean loss of the pooled network, as it is served."""
        moving = self.state[SHARED]["parameters"], self.state[POOLED]["parameters"]
        fixed = moving, self.state[POOLED]["statistics"], self._idle
        return fmean(
            float(
                _loss(*fixed, replicated(batch), self._graphs[True], self._objective, UNGATED)[1][0]
            )
            for batch in batches
        )

    def network(self, site: str | None = None) -> Any:
        """The network for serving, with the pooled normalisation or a site's."""
        part = self.state[part_of(site)]
        moving = self.state[SHARED]["parameters"], part["parameters"]
        return _merge(self._served_graph, moving, part["statistics"], self._idle)

    def _move(self, part: Tree, gradients: Tree, goal: str, rate: float) -> None:
        moments, name = part["moments"], _moments_of(goal)
        part["parameters"], moments[name] = _descend(
            self._optimizer, part["parameters"], moments[name], gradients, rate
        )


@dataclass(frozen=True)
class _Optimizer:
    """With no rate, so that runs which differ only in that share what is compiled."""

    name: str
    weight_decay: float

    def build(self) -> optax.GradientTransformation:
        """Muon takes the convolution kernels, decays them, and leaves the rest to Adam."""
        if self.name != "muon":
            return optax.adam(1.0) if self.name == "adam" else optax.sgd(1.0, momentum=0.9)
        kernel = optax.contrib.MuonDimensionNumbers(reduction_axis=(0, 1, 2), output_axis=3)
        muon = optax.contrib.muon(
            1.0,
            beta=0.9,
            weight_decay=self.weight_decay,
            consistent_rms=0.2,
            muon_weight_dimension_numbers=partial(
                jax.tree.map, lambda p: kernel if p.ndim == 4 else None
            ),
        )
        return optax.chain(optax.clip_by_global_norm(2.0), muon)


@partial(jax.jit, static_argnums=0)
def _begin_descent(optimizer: _Optimizer, parameters: Tree) -> Tree:
    return optimizer.build().init(parameters)


@partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
def _descend(
    optimizer: _Optimizer, parameters: Tree, moments: Tree, gradients: Tree, rate: float
) -> tuple[Tree, Tree]:
    updates, moments = optimizer.build().update(gradients, moments, parameters)
    return optax.apply_updates(parameters, optax.tree.scale(rate, updates)), moments


def _total_loss(
    moving: Tree,
    statistics: Tree,
    idle: Tree,
    batch: Tree,
    graph: nnx.GraphDef[Any],
    objective: Objective,
    goal: str,
) -> tuple[jax.Array, Tree]:
    network = _merge(graph, moving, statistics, idle)
    total, own = objective(network, batch, goal)
    updated = nnx.to_pure_dict(nnx.state(network, nnx.BatchStat))
    return total, (own, {name: updated[name] for name in statistics})


_STATIC = ("graph", "objective", "goal")
_loss = jax.jit(_total_loss, static_argnames=_STATIC)
_gradients = jax.jit(jax.grad(_total_loss, has_aux=True), static_argnames=_STATIC)


def _merge(graph: nnx.GraphDef[Any], moving: Tree, statistics: Tree, idle: Tree) -> Any:
    (shared, own), (idle_statistics, idle_parameters) = moving, idle
    return nnx.merge(graph, shared, idle_parameters | own, idle_statistics | statistics, copy=True)


def _in_mode(network: nnx.Module, **attributes: object) -> nnx.Module:
    network = nnx.clone(network)
    network.set_attributes(raise_if_not_found=False, **attributes)  # type: ignore[arg-type]
    return network


def _moments_of(goal: str) -> str:
    """The ancillary update has an optimiser of its own, or it would move the global decoder by momentum."""
    return ANCILLARY if goal == ANCILLARY else GLOBAL


def _exported(tree: Tree) -> Tree:
    return {name: branch for name, branch in tree.items() if name != "ancillary"}
