"""Mean metrics by site with confidence intervals, and a paired test between two models.

Both resample patients rather than scans, because one patient's scans are not independent.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from pandfog_model.evaluation.measures import measures
from pandfog_model.evaluation.scores import Score

RESAMPLES = 2000
EXACT_PATIENTS, PERMUTATIONS = 14, 20_000
ALL_VOLUMES = "all volumes"


@dataclass(frozen=True)
class Estimate:
    """A value with its 95 % bootstrap interval, which is None if there is only one patient."""

    value: float
    low: float | None
    high: float | None

    def __str__(self) -> str:
        return f"{self.value:.1f}" + (
            "" if self.low is None else f" ({self.low:.1f} to {self.high:.1f})"
        )


@dataclass(frozen=True)
class Summary:
    """The estimate of each metric for one group of scans."""

    group: str
    scans: int
    patients: int
    estimates: dict[str, Estimate]


@dataclass(frozen=True)
class Difference:
    """One model's lesion Dice minus another's, as a mean over patients."""

    group: str
    patients: int
    estimate: Estimate
    p_value: float
    """The two-sided p-value of a permutation test that flips each patient's sign."""


def summarise(scores: Sequence[Score]) -> list[Summary]:
    """Summarise the scores of each site, and of all volumes together.

    Volumes are scored one by one and then averaged. A site's single slices form a separate group,
    whose counts are pooled before the metrics are computed.
    """
    summaries = []
    for name, group in _groups(scores).items():
        owners = _patients(group)
        patients = int(owners.max()) + 1
        weights = _draws(patients)[:, owners]
        known = {
            m: int(np.isfinite(v).sum())
            for m, v in _means(group, np.eye(patients)[:, owners]).items()
        }
        estimates = {
            m: _estimate(drawn, known[m]) for m, drawn in _means(group, weights).items() if known[m]
        }
        summaries.append(Summary(name, len(group), patients, estimates))
    return summaries


def compare(scores: Sequence[Score], others: Sequence[Score]) -> list[Difference]:
    """Test the difference in lesion Dice for each group. Both must score the same rows."""
    differences = []
    for (name, ours), theirs in zip(_groups(scores).items(), _groups(others).values(), strict=True):
        owners = _patients(ours)
        each = np.eye(owners.max() + 1)[:, owners]
        gains = _gains(*(_means(scored, each)["lesion_dice"] for scored in (ours, theirs)))
        gains = gains[np.isfinite(gains)]
        if patients := len(gains):
            estimate = _estimate(_draws(patients) @ gains / patients, patients)
            differences.append(Difference(name, patients, estimate, _p_value(gains)))
    return differences


def _p_value(gains: NDArray[np.float64]) -> float:
    """Run a two-sided sign-flip test, which is exact for up to `EXACT_PATIENTS` patients."""
    patients = len(gains)
    if patients <= EXACT_PATIENTS:
        signs = np.array(list(product((-1, 1), repeat=patients)))
    else:
        drawn = np.random.default_rng(0).choice((-1, 1), (PERMUTATIONS, patients))
        signs = np.vstack([np.ones(patients), drawn])
    return float(np.mean(abs(signs @ gains) >= abs(gains.sum()) - 1e-9))


def _gains(ours: NDArray[np.float64], theirs: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the difference in Dice for each patient.

    On slices without lesions, a model that marks nothing has no Dice. That counts as 100 if the
    other model marks something.
    """
    return np.where(
        np.isnan(ours) & np.isnan(theirs),
        np.nan,
        np.nan_to_num(ours, nan=100) - np.nan_to_num(theirs, nan=100),
    )


def _groups(scores: Sequence[Score]) -> dict[str, list[Score]]:
    groups = defaultdict(list)
    for score in sorted(scores, key=lambda s: (s.slices == 1, s.row.site)):
        groups[f"{score.row.site}, {'single slices' if score.slices == 1 else 'volumes'}"].append(
            score
        )
    volumes = [score for score in scores if score.slices > 1]
    return groups | ({ALL_VOLUMES: volumes} if volumes else {})


def _patients(group: Sequence[Score]) -> NDArray[np.intp]:
    """Return the index of each score's patient, counting from 0."""
    return np.unique([repr(score.row.person) for score in group], return_inverse=True)[1]


def _draws(patients: int) -> NDArray[np.float64]:
    """Return how often each bootstrap resample draws each patient. Row 0 draws each once."""
    drawn = np.random.default_rng(0).multinomial(
        patients, np.full(patients, 1 / patients), RESAMPLES
    )
    return np.vstack([np.ones(patients), drawn])


def _means(group: Sequence[Score], weights: NDArray[np.float64]) -> dict[str, NDArray[np.float64]]:
    """Return each metric's mean for each row of `weights`, which is (resamples, scans)."""
    if group[0].slices == 1:
        return measures(np.tensordot(weights, np.array([score.counts for score in group]), 1))
    each = [score.measures() for score in group]
    values = np.array([list(of_scan.values()) for of_scan in each])
    with np.errstate(invalid="ignore"):
        means = weights @ np.nan_to_num(values) / (weights @ np.isfinite(values))
    return dict(zip(each[0], means.T, strict=True))


def _estimate(drawn: NDArray[np.float64], patients: int) -> Estimate:
    low, high = np.nanpercentile(drawn, (2.5, 97.5)).tolist() if patients > 1 else (None, None)
    return Estimate(float(drawn[0]), low, high)
