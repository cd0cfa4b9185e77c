from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Context, Error, Message, RecordDict
from hypothesis import given, settings
from hypothesis import strategies as st

from builders.federation import DirectGrid, stage_of
from pandfog_model.federation import secure_sum
from pandfog_model.federation.secure_sum import (
    CLIPPING_RANGE,
    LEVELS,
    RefusalError,
    masking,
    secure_mean,
    update_record,
)

pytestmark = pytest.mark.slow
STAGES = ("setup", "share_keys", "collect_masked_vectors", "unmask")


def site_with(update, weight=1):
    context = Context(0, 0, {}, RecordDict(), {})

    def answer(message):
        try:
            return masking(
                message,
                context,
                lambda m, _: Message(update_record(update, 50, weight), reply_to=m),
            )
        except RefusalError as error:
            return Message(Error(0, str(error)), reply_to=message)

    return SimpleNamespace(answer=answer, error=None)


def mean_of(updates, weights, leaving=None, change=lambda message: None):
    """`leaving` gives, by site, the stage from which it is silent.

    Returns the mean, its sites and all replies.
    """
    replies = []

    def deliver(name, message, reply):
        if STAGES.index(stage_of(message)) < (leaving or {}).get(name, len(STAGES)):
            replies.append((stage_of(message), reply))
            return reply
        return None

    grid = DirectGrid(
        dict(enumerate(map(site_with, updates, weights, strict=True))), deliver, change
    )
    orders = {node: RecordDict() for node in grid.nodes}
    mean, nodes = secure_mean(grid, orders, attempt=1, largest_weight=max(weights), timeout_s=1)
    return mean, sorted(grid.nodes[node][0] for node in nodes), replies


def random_updates(count, seed=0):
    return np.random.default_rng(seed).uniform(-7.9, 7.9, (count, 50)).astype("f4")


@settings(max_examples=8)
@given(st.lists(st.integers(1, 5000), min_size=3, max_size=5), st.integers(0, 99))
def test_the_secure_mean_is_the_plain_one_within_quantisation(weights, seed):
    updates = random_updates(len(weights), seed)
    mean, _, _ = mean_of(updates, weights)
    step = 2 * CLIPPING_RANGE / LEVELS
    np.testing.assert_allclose(
        mean, np.average(updates, axis=0, weights=weights), atol=2 * len(weights) * step, rtol=0
    )


@pytest.mark.parametrize("stage", range(4))
def test_one_of_four_may_leave_at_any_stage(stage):
    updates = random_updates(4)
    mean, sites, _ = mean_of(updates, [1] * 4, {0: stage})
    assert sites == ([0, 1, 2, 3] if stage == 3 else [1, 2, 3])
    np.testing.assert_allclose(mean, updates[sites].mean(axis=0), atol=2e-5)


@pytest.mark.parametrize("stage", range(3))
def test_with_two_left_no_key_is_given_up(stage):
    mean, _, replies = mean_of(random_updates(4), [1] * 4, {0: stage, 1: stage})
    assert mean is None
    assert "unmask" not in [stage for stage, _ in replies]


@pytest.mark.parametrize(
    "bad", [np.full(50, np.nan), np.full(50, np.inf), np.full(50, 8.5), np.zeros(49)]
)
def test_a_site_holds_a_bad_update_back(bad):
    updates = random_updates(3)
    mean, sites, _ = mean_of([*updates, bad.astype("f4")], [1] * 4)
    assert sites == [0, 1, 2]
    np.testing.assert_allclose(mean, updates.mean(axis=0), atol=2e-5)


@pytest.mark.parametrize(
    ("stage", "key", "value"),
    [
        ("setup", "threshold", lambda asked: 2),
        ("setup", "mod_range", lambda asked: 2**60),
        ("unmask", "dead_nids", lambda asked: asked["active_nids"][:1]),
    ],
)
def test_sites_refuse_terms_that_would_expose_one(stage, key, value):
    def weaken(message):
        if stage_of(message) == stage:
            asked = message.content.config_records["secaggplus_configs"]
            assert key in asked
            asked[key] = value(asked)

    mean, _, replies = mean_of(random_updates(4), [1] * 4, change=weaken)
    assert mean is None
    assert [reply.has_error() for at, reply in replies if at == stage] == [True] * 4


def test_a_mask_depends_on_the_whole_key():
    """These two fold to the same 32 bits."""
    first, second = (secure_sum._masks(key, 2**32, [(8,)])[0] for key in (b"abcd" * 8, b"efgh" * 8))
    assert (first != second).all()
