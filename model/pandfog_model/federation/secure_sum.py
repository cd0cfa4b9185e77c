"""Secure aggregation of the sites' updates by Flower's SecAgg+, with stricter checks.

Every site in a round is a neighbour of every other. Unmasking needs a majority of them, and at
least three.
"""

import hashlib
import math
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.clientapp.typing import ClientAppCallable
from flwr.common import (
    Code,
    FitIns,
    FitRes,
    Parameters,
    Status,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.compat.common import recorddict_compat as compat
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD
from flwr.server.workflow.constant import Key as WorkflowKey
from flwr.server.workflow.secure_aggregation.secaggplus_workflow import WorkflowState
from flwr.serverapp import Grid
from numpy.typing import NDArray

from pandfog.image.arrays import Floats
from pandfog_model.federation.plan import FEWEST_SITES

CLIPPING_RANGE, LEVELS, MODULUS = 8.0, 2**22, 2**32
MOST_SITES = MODULUS // LEVELS - 1
NO_PARAMETERS = Parameters([], "")


class RefusalError(Exception):
    """Raised when a site declines to continue with a round.

    The reason is sent to the coordinator, so it must reveal nothing about the site's data.
    """


def secure_mean(
    grid: Grid,
    orders: Mapping[int, RecordDict],
    *,
    attempt: int,
    largest_weight: int,
    timeout_s: float,
) -> tuple[NDArray[np.float64] | None, list[int]]:
    """Run one round of training, and average the updates without seeing any one of them.

    Args:
        grid: Flower's connection to the sites.
        orders: The content of the training message for each node ID.
        attempt: The number of this attempt.
        largest_weight: The largest weight that a site may give its update.
        timeout_s: How long to wait for the replies in each stage.

    Returns:
        The weighted mean, or None if too few sites were left, and the nodes that it includes.
    """
    strategy = _Strategy(grid, list(orders))
    context = LegacyContext(Context(0, 0, {}, RecordDict(), {}), strategy=strategy)
    context.state[MAIN_CONFIGS_RECORD] = ConfigRecord({WorkflowKey.CURRENT_ROUND: attempt})
    context.state[MAIN_PARAMS_RECORD] = compat.parameters_to_arrayrecord(NO_PARAMETERS, True)
    _Workflow(orders, largest_weight, timeout_s)(grid, context)
    return strategy.mean, strategy.included


def update_record(update: Floats, size: int, weight: int) -> RecordDict:
    """Check a site's update, and pack it for `masking`.

    Flower would silently clip a large value, and a value that is not finite would corrupt the sum.

    Raises:
        RefusalError: If the update has the wrong size, is not finite, or would be clipped.
    """
    if update.shape != (size,):
        raise RefusalError("its update has the wrong shape")
    if not np.isfinite(update).all():
        raise RefusalError("its update is not finite")
    if abs(update).max() >= CLIPPING_RANGE:
        raise RefusalError("its update is outside the clipping range")
    parameters = ndarrays_to_parameters([update.astype(np.float64)])
    return compat.fitres_to_recorddict(FitRes(Status(Code.OK, ""), parameters, weight, {}), False)


def masking(message: Message, context: Context, train: ClientAppCallable) -> Message:
    """Handle one stage of SecAgg+ at a site, and refuse terms that are too weak.

    Flower alone would accept any unmasking threshold that the coordinator asks for.
    """
    asked: Any = message.content.config_records[RECORD_KEY_CONFIGS]
    if asked[Key.STAGE] == Stage.SETUP:
        terms = asked[Key.CLIPPING_RANGE], asked[Key.TARGET_RANGE], asked[Key.MOD_RANGE]
        too_few = asked[Key.THRESHOLD] < _threshold(asked[Key.SHARE_NUMBER])
        if too_few or terms != (CLIPPING_RANGE, LEVELS, MODULUS):
            raise RefusalError("the terms of the secure sum are too weak")
    elif asked[Key.STAGE] == Stage.UNMASK:
        nodes = [*asked[Key.ACTIVE_NODE_ID_LIST], *asked[Key.DEAD_NODE_ID_LIST]]
        if len(set(nodes)) < len(nodes):
            raise RefusalError("it was asked to unmask one site twice")
    return secaggplus_mod(message, context, train)


def _threshold(sites: int) -> int:
    """Return how many sites must take part in unmasking."""
    return max(FEWEST_SITES, sites // 2 + 1)


class _Workflow(SecAggPlusWorkflow):
    """Flower's SecAgg+ workflow, changed to send each node its own order."""

    def __init__(
        self, orders: Mapping[int, RecordDict], largest_weight: int, timeout_s: float
    ) -> None:
        super().__init__(
            num_shares=1.0,
            reconstruction_threshold=_threshold(len(orders)),
            max_weight=float(largest_weight),
            clipping_range=CLIPPING_RANGE,
            quantization_range=LEVELS,
            modulus_range=MODULUS,
            timeout=timeout_s,
        )
        self._orders = orders

    def collect_masked_vectors_stage(
        self, grid: Grid, context: LegacyContext, state: WorkflowState
    ) -> bool:
        # A site that left before it shared its keys has masked nothing. Drop it, or Flower would
        # still ask the other sites for its keys.
        state.sampled_node_ids = set(state.active_node_ids)
        state.nid_to_neighbours = {
            node: set(state.active_node_ids) for node in state.active_node_ids
        }
        state.nid_to_fitins = dict(self._orders)
        return super().collect_masked_vectors_stage(grid, context, state)


class _Strategy(FedAvg):
    """A strategy that selects the given nodes and records their mean."""

    def __init__(self, grid: Grid, nodes: list[int]) -> None:
        super().__init__()
        self._proxies = [GridClientProxy(node, grid, 0) for node in nodes]
        self.mean: NDArray[np.float64] | None = None
        self.included: list[int] = []

    def configure_fit(self, *_: Any, **__: Any) -> Any:
        return [(proxy, FitIns(NO_PARAMETERS, {})) for proxy in self._proxies]

    def aggregate_fit(self, server_round: int, results: Any, failures: Any) -> Any:
        """Record the unmasked mean, which Flower has put into every result."""
        self.mean = parameters_to_ndarrays(results[0][1].parameters)[0]
        self.included = [proxy.node_id for proxy, _ in results]
        return None, {}


def _masks(
    seed: bytes, num_range: int, dimensions_list: list[tuple[int, ...]]
) -> list[NDArray[np.int64]]:
    """Expand a key into masks with SHAKE-256, in place of Flower's generator.

    Flower folds the key into the 32-bit seed of a Mersenne Twister, which could be found by brute
    force.
    """
    sizes = [math.prod(shape) for shape in dimensions_list]
    stream = (
        np.frombuffer(hashlib.shake_256(seed).digest(4 * sum(sizes)), "<u4").astype(np.int64)
        % num_range
    )
    pieces = np.split(stream, np.cumsum(sizes)[:-1])
    return [piece.reshape(shape) for piece, shape in zip(pieces, dimensions_list, strict=True)]


for _user in (secaggplus_mod, SecAggPlusWorkflow):
    _module: Any = import_module(_user.__module__)
    assert hasattr(_module, "pseudo_rand_gen")
    _module.pseudo_rand_gen = _masks
