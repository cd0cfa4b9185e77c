"""Deciding how many of a job's slabs each worker and the cloud take, by earliest finish time."""

import heapq
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, inf

from pandfog.fog.names import CLOUD
from pandfog.fog.policy import SitePolicy

JOINING_S = 0.15
"""The cost of adding one more worker to a job, in messages and a TLS handshake.

A scan is split only where that gains more than this.
"""


@dataclass(frozen=True)
class Lane:
    """The predicted timing of a worker or the cloud.

    Its first slab would be finished after `first_s`, and one more every `each_s`.
    """

    performer: str
    first_s: float
    each_s: float


def place(
    slabs: int, workers: Sequence[Lane], cloud: Lane | None, policy: SitePolicy, waited_s: float
) -> tuple[Counter[str], str]:
    """Return the number of slabs for each performer, and the reason for that choice.

    Nothing is placed if neither a worker nor the cloud is available.
    """
    if policy.cloud == "never":
        cloud = None
    if cloud and (policy.cloud == "always" or not workers):
        why = (
            "the site's policy is 'always'"
            if policy.cloud == "always"
            else "no worker is available"
        )
        return Counter({CLOUD: slabs}), why
    if not workers:
        return Counter(), "no worker is available"
    shares, fog_s = _fill(slabs, workers, None, inf)
    left_s = policy.target_s - waited_s
    target = f"the target of {policy.target_s:g} s"
    if fog_s <= left_s:
        return shares, f"the fog finishes in {waited_s + fog_s:.1f} s, within {target}"
    late = f"the fog alone needs {ceil(10 * (waited_s + fog_s)) / 10} s, past {target}"
    if cloud is None:
        return shares, f"{late}, but the cloud may not be used"
    mixed, mixed_s = _fill(slabs, workers, cloud, left_s)
    if CLOUD not in mixed or mixed_s >= fog_s:
        return shares, f"{late}, but the cloud is no sooner"
    return mixed, f"{late}; with the cloud, {waited_s + mixed_s:.1f} s"


def _fill(
    slabs: int, workers: Sequence[Lane], cloud: Lane | None, target_s: float
) -> tuple[Counter[str], float]:
    """Give each slab to whoever would finish it first. Return the shares and the finish time.

    A slab goes to the cloud only if no worker would finish it within `target_s`.
    """
    first = min(workers, key=lambda lane: (lane.first_s, lane.performer))
    next_done = [
        (w.first_s + (0 if w is first else JOINING_S), w.performer, w.each_s) for w in workers
    ]
    heapq.heapify(next_done)
    shares: Counter[str] = Counter()
    finish_s = 0.0
    for _ in range(slabs):
        done_s, performer, each_s = next_done[0]
        cloud_s = cloud.first_s + shares[CLOUD] * cloud.each_s if cloud else inf
        if done_s > target_s and cloud_s < done_s:
            done_s, performer = cloud_s, CLOUD
        else:
            heapq.heapreplace(next_done, (done_s + each_s, performer, each_s))
        shares[performer] += 1
        finish_s = max(finish_s, done_s)
    return shares, finish_s
