"""Data parallelism on one host or many. Each device holds the network and part of each batch."""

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
    """The processes of a multi-host run.

    `coordinator` is the host:port on which process 0 listens, `processes` is their number, and
    `process` is the index of this one.
    """

    coordinator: str
    processes: int
    process: int

    def join(self) -> None:
        """Connect to the other processes. Call this before any other use of JAX."""
        jax.distributed.initialize(
            self.coordinator,
            self.processes,
            self.process,
            coordinator_bind_address=self.coordinator,
        )


def require_agreement(description: str) -> None:
    """Raise a `TrainingError` unless every process passes the same description."""
    digests = multihost_utils.process_allgather(
        np.frombuffer(hashlib.sha256(description.encode()).digest(), np.uint8)
    )
    if (digests != digests[0]).any():
        raise TrainingError(
            "The processes differ in their recipe, data or checkpoint",
            "Give them the same files, and one shared folder.",
        )


def whole_batch(batch: int) -> int:
    """Round a batch size up to a multiple of the number of devices."""
    return -(-batch // jax.device_count()) * jax.device_count()


def own_examples(batch: int) -> range:
    """Return the positions in a batch that this process fills."""
    share = batch // jax.process_count()
    return range(jax.process_index() * share, (jax.process_index() + 1) * share)


def spread(own: Tree) -> Tree:
    """Assemble each process's examples into one batch, sharded over all devices."""
    if jax.process_count() == 1:  # the examples need not pass through the host's memory
        return jax.device_put(own, _sharding("batch"))
    return jax.tree.map(
        lambda part: jax.make_array_from_process_local_data(_sharding("batch"), part), own
    )


def replicated(tree: Tree) -> Tree:
    """Copy a tree of arrays to every device."""
    return jax.tree.map(
        lambda leaf: jax.make_array_from_process_local_data(_sharding(), np.asarray(leaf)), tree
    )


def _sharding(*axes: str) -> NamedSharding:
    return NamedSharding(Mesh(np.array(jax.devices()), ("batch",)), PartitionSpec(*axes))
