"""A classifier's scores, with a baseline that guesses from each image's source alone."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from pandfog.process.cores import thread_pool
from pandfog.xray.classifier import CLASSES, Classifier, check_known_answer
from pandfog_model.xray.manifest import RadiographRow


@dataclass(frozen=True)
class ClassScores:
    """Scores in percent. `confusion` has a row per label and a column per prediction."""

    images: int
    accuracy: float
    source_alone: float
    per_class: dict[str, dict[str, float | None]]
    confusion: list[list[int]]


def score_classifier(
    rows: Sequence[RadiographRow], classifier: Classifier, known: Sequence[RadiographRow]
) -> ClassScores:
    """Score a classifier on `rows`. The source-only baseline is fitted to `known`."""
    check_known_answer(classifier)
    with thread_pool() as pool:
        predictions = pool.map(
            lambda row: classifier.probabilities(row.load(classifier.manifest.side)).argmax(), rows
        )
        confusion = confusion_matrix([CLASSES.index(row.label) for row in rows], list(predictions))
    accuracy = 100 * float(np.trace(confusion)) / len(rows)
    return ClassScores(
        len(rows), accuracy, source_alone(rows, known), per_class(confusion), confusion
    )


def confusion_matrix(labels: ArrayLike, predictions: ArrayLike) -> list[list[int]]:
    pairs = np.asarray(labels, np.intp) * len(CLASSES) + np.asarray(predictions, np.intp)
    matrix: list[list[int]] = (
        np.bincount(pairs, minlength=len(CLASSES) ** 2).reshape(len(CLASSES), -1).tolist()
    )
    return matrix


def per_class(confusion: ArrayLike) -> dict[str, dict[str, float | None]]:
    """Return each class's one-against-the-rest metrics in percent, or None where undefined.

    Sensitivity, specificity and accuracy are the measures of Laxmi Lydia et al. 2021,
    doi:10.1007/s00500-021-06514-6. Precision and F-score are added.
    """
    matrix = np.asarray(confusion)
    hits, total = np.diag(matrix), matrix.sum()
    labelled, predicted = matrix.sum(axis=1), matrix.sum(axis=0)
    rejected = total - labelled - predicted + hits
    fractions = {
        "sensitivity": (hits, labelled),
        "specificity": (rejected, total - labelled),
        "accuracy": (hits + rejected, np.full_like(hits, total)),
        "precision": (hits, predicted),
        "f_score": (2 * hits, labelled + predicted),
    }
    return {
        label: {
            name: float(100 * part[i] / whole[i]) if whole[i] else None
            for name, (part, whole) in fractions.items()
        }
        for i, label in enumerate(CLASSES)
    }


def source_alone(rows: Sequence[RadiographRow], known: Sequence[RadiographRow]) -> float:
    """Return the accuracy of predicting each image's label as the commonest of its source.

    The commonest label is taken from `known`, or from `rows` for a source that `known` lacks.
    """
    labels: defaultdict[str, Counter[str]] = defaultdict(Counter)
    seen = {row.source.casefold() for row in known}
    for row in (*known, *(row for row in rows if row.source.casefold() not in seen)):
        labels[row.source.casefold()][row.label] += 1
    return (
        100
        * sum(labels[row.source.casefold()].most_common(1)[0][0] == row.label for row in rows)
        / len(rows)
    )
