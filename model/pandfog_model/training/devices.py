"""The devices that train, on one host or many. Each holds the whole network and a share of each batch."""

import hashlib
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from pandfog.errors import TrainingError

Tree = Any


@dataclass(frozen=True)
class Cluster:
    """Where process 0 listens, as host:port; how many processes there are; and which this is."""

    coordinator: str
    processes: int
    process: int

    def join(self) -> None:
        """Call before anything else in JAX."""
        jax.distributed.initialize(
            self.coordinator,
            self.processes,
            self.process,
            coordinator_bind_address=self.coordinator,
        )


def require_agreement(description: str) -> None:
    digests = multihost_utils.process_allgather(
        np.frombuffer(hashlib.sha256(description.encode()).digest(), np.uint8)
    )
    if (digests != digests[0]).any():
        raise TrainingError(
            "The processes differ in their recipe, data or checkpoint",
            "Give them the same files, and one shared folder.",
        )


def whole_batch(batch: int) -> int:
    """The batch, rounded up to give each device as many examples."""
    return -(-batch // jax.device_count()) * jax.device_count()


def own_examples(batch: int) -> range:
    """The places in a batch that this process fills."""
    share = batch // jax.process_count()
    return range(jax.process_index() * share, (jax.process_index() + 1) * share)


def spread(own: Tree) -> Tree:
    """One batch over all devices, from each process's own examples."""
    return jax.tree.map(
        lambda part: jax.make_array_from_process_local_data(_sharding("batch"), part), own
    )


def replicated(tree: Tree) -> Tree:
    return jax.tree.map(
        lambda leaf: jax.make_array_from_process_local_data(_sharding(), np.asarray(leaf)), tree
    )


def _sharding(*axes: str) -> NamedSharding:
    return NamedSharding(Mesh(np.array(jax.devices()), ("batch",)), PartitionSpec(*axes))
