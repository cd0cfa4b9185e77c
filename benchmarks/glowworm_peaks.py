"""Compare glowworm search with random search on the Peaks function over -3..3.

Both get the same number of evaluations. With --xray, they are also compared on squeezenet's
hyperparameters, by validation loss.

    python benchmarks/glowworm_peaks.py [--xray]
"""

import sys
from itertools import islice

import numpy as np

from builders.scans import SHARED_DATA
from pandfog_model.tuning.glowworm import Swarm

PEAKS = np.array([(-0.0093, 1.5814), (-0.4600, -0.6292), (1.2857, -0.0048)])
FOUND_WITHIN, SEEDS = 0.05, 30


def peaks(place):
    x, y = 6 * place - 3
    return (
        3 * (1 - x) ** 2 * np.exp(-(x**2) - (y + 1) ** 2)
        - 10 * (x / 5 - x**3 - y**5) * np.exp(-(x**2) - y**2)
        - np.exp(-((x + 1) ** 2) - y**2) / 3
    )


def nearest(places):
    """Return the distance from each peak to the nearest of these places."""
    return np.linalg.norm(6 * places[:, None] - 3 - PEAKS, axis=2).min(axis=0)


def found_by_swarm(seed):
    """Return each peak's distance to the nearest final glowworm, and the evaluation count."""
    tried = []
    flight = Swarm(100).fly(lambda p: tried.append(1) or peaks(p), 2, np.random.default_rng(seed))
    *_, (places, _) = islice(flight, 120)
    return nearest(places), len(tried)


def main():
    swarm, budgets = map(np.array, zip(*map(found_by_swarm, range(SEEDS)), strict=True))
    random = np.array(
        [nearest(np.random.default_rng(s).random((n, 2))) for s, n in enumerate(budgets)]
    )
    print(f"{SEEDS} seeds, {budgets.mean():.0f} evaluations each")
    for name, distances in (("glowworm", swarm), ("random", random)):
        share = np.mean(distances < FOUND_WITHIN)
        print(
            f"{name:9} finds {share:.0%} of the peaks within {FOUND_WITHIN}; "
            f"median miss {np.median(distances):.3f}"
        )
    if "--xray" in sys.argv:
        from pandfog.process.memory import keep_freed_memory
        from pandfog_model.recipe import load_recipe
        from pandfog_model.tuning.search import tune

        keep_freed_memory()
        small = [
            "network.side=48",
            "training.steps=80",
            "training.optimizer=adam",
            "training.weight_decay=0",
        ]
        for seed in range(3):
            recipe = load_recipe("squeezenet", [*small, f"training.seed={seed}"])
            for name, at_random in (("glowworm", False), ("random", True)):
                trials = tune(
                    SHARED_DATA / "cxr/manifest.csv", recipe, trials=12, at_random=at_random
                )
                print(seed, name, min(trials, key=lambda trial: trial.loss), flush=True)
    return bool(np.mean(swarm < FOUND_WITHIN) < 0.9)


if __name__ == "__main__":
    sys.exit(main())
