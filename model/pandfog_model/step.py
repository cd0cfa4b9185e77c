"""One training step."""

from functools import partial
from typing import Any

import jax
import optax
from flax import nnx

from pandfog_model.data import Batch
from pandfog_model.losses import interaction_loss, segmentation_loss
from pandfog_model.network import POOLED, MultiDecoder, site_key
from pandfog_model.recipe import Recipe, TrainingConfig

SHARED = "shared"
WARM_UP_SHARE = 0.03
DECAY_SHARE = 0.7

Tree = Any


class Learner:
    """A network's variables and its optimiser's, in parts: the shared kernels, the pooled normalisation, each site.

    A step moves the shared part and one other. The rest stand still, where one optimiser's momentum would drift them.
    """

    def __init__(self, network: MultiDecoder, recipe: Recipe, sites: list[str]) -> None:
        self._config = config = recipe.training
        self._optimizer = _optimizer(config)
        keys = [POOLED, *map(site_key, sites)]
        network.train()  # type: ignore[no-untyped-call]
        self._graph, statistics, *parts = nnx.split(network, nnx.BatchStat, *map(nnx.PathContains, keys), ...)
        parameters = dict(zip([*keys, SHARED], map(nnx.to_pure_dict, parts), strict=True))
        self.state: dict[str, Tree] = {
            "parameters": parameters,
            "statistics": nnx.to_pure_dict(statistics),
            "optimizer": {key: self._optimizer.init(part) for key, part in parameters.items()},
        }
        self._step = jax.jit(self._update, static_argnames="key", donate_argnames="state")

    def step(self, step: int, site: str | None, batch: Batch) -> float:
        """Learn from one batch. Returns the global decoder's segmentation loss."""
        progress = (step + 0.5) / self._config.steps
        rate = min(progress / WARM_UP_SHARE, 1.0, (1 - progress) / DECAY_SHARE)
        self.state, loss = self._step(self.state, batch, rate, key=POOLED if site is None else site_key(site))
        return float(loss)

    def network(self) -> MultiDecoder:
        return self._merge(self.state["parameters"], self.state["statistics"])

    def _merge(self, parameters: dict[str, Tree], statistics: Tree) -> MultiDecoder:
        network: MultiDecoder = nnx.merge(self._graph, statistics, *parameters.values(), copy=True)
        return network

    def _loss(self, moving: Tree, state: Tree, batch: Batch, key: str) -> tuple[jax.Array, tuple[jax.Array, Tree]]:
        network = self._merge(state["parameters"] | moving, state["statistics"])
        images, targets, known = map(jax.numpy.asarray, batch)
        if key == POOLED:
            total = own = segmentation_loss(network(images), targets, known)
        else:
            # Paper 1's equations 4 and 5, in one update.
            logits, ancillary_logits = network.at_site(images, key)
            own, sigma = segmentation_loss(logits, targets, known), self._config.interaction_weight
            total = (1 - sigma) * own + sigma * interaction_loss(logits, ancillary_logits, known)
            total += segmentation_loss(ancillary_logits, targets, known)
        return total, (own, nnx.to_pure_dict(nnx.state(network, nnx.BatchStat)))

    def _update(self, state: Tree, batch: Batch, rate: float, key: str) -> tuple[Tree, jax.Array]:
        parameters, moments = dict(state["parameters"]), dict(state["optimizer"])
        moving = {part: parameters[part] for part in (SHARED, key)}
        gradients, (loss, statistics) = jax.grad(self._loss, has_aux=True)(moving, state, batch, key)
        for part in moving:
            updates, moments[part] = self._optimizer.update(gradients[part], moments[part], parameters[part])
            parameters[part] = optax.apply_updates(parameters[part], optax.tree.scale(rate, updates))
        return {"parameters": parameters, "statistics": statistics, "optimizer": moments}, loss


def _optimizer(config: TrainingConfig) -> optax.GradientTransformation:
    """Muon for convolution kernels and Adam for the rest, at the peak rate."""
    kernel = optax.contrib.MuonDimensionNumbers(reduction_axis=(0, 1, 2), output_axis=3)
    muon = optax.contrib.muon(
        config.learning_rate,
        beta=0.9,
        weight_decay=config.weight_decay,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=partial(jax.tree.map, lambda p: kernel if p.ndim == 4 else None),
    )
    return optax.chain(optax.clip_by_global_norm(2.0), muon)
