"""Glowworm swarm optimisation (Krishnanand and Ghose 2009) in the unit cube.

The equations are those of Laxmi Lydia et al. 2021, doi:10.1007/s00500-021-06514-6.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.float64]


@dataclass(frozen=True)
class Swarm:
    """A swarm's size and constants.

    The defaults are the method's usual values. Its usual lengths suit a space six units wide, so
    they are divided by six here.
    """

    glowworms: int
    step: float = 0.03 / 6
    sensor_range: float = 2.0 / 6
    decay: float = 0.4
    gain: float = 0.6
    range_gain: float = 0.08 / 6
    neighbours: int = 5
    first_luciferin: float = 5.0

    def fly(
        self, brightness: Callable[[Points], float], dimensions: int, rng: np.random.Generator
    ) -> Iterator[tuple[Points, Points]]:
        """Maximise `brightness`, yielding each iteration's positions and values without end.

        Positions are (glowworms, dimensions). A glowworm that has not moved is not scored again.

        luciferin  l_i <- (1 - rho) l_i + gamma J(x_i)
        choice     p_ij = (l_j - l_i) / sum_k (l_k - l_i), over the brighter ones within r_i
        movement   x_i <- x_i + s (x_j - x_i) / |x_j - x_i|
        range      r_i <- min(r_s, max(0, r_i + beta (n_t - |N_i|)))
        """
        count = self.glowworms
        places = rng.random((count, dimensions))
        values, moved = np.zeros(count), np.ones(count, bool)
        luciferin, ranges = np.full(count, self.first_luciferin), np.full(count, self.sensor_range)
        while True:
            values[moved] = [brightness(place) for place in places[moved]]
            yield places.copy(), values.copy()
            luciferin = (1 - self.decay) * luciferin + self.gain * values
            offsets = places[None] - places[:, None]
            distances = np.linalg.norm(offsets, axis=2)
            pull = np.maximum(luciferin[None] - luciferin[:, None], 0) * (
                (distances > 0) & (distances < ranges[:, None])
            )
            moved = pull.any(axis=1)
            for i in np.flatnonzero(moved):
                j = rng.choice(count, p=pull[i] / pull[i].sum())
                places[i] = np.clip(places[i] + self.step * offsets[i, j] / distances[i, j], 0, 1)
            spare = self.neighbours - np.count_nonzero(pull, axis=1)
            ranges = np.clip(ranges + self.range_gain * spare, 0, self.sensor_range)
