"""A classifier's scores, always beside what the images' source alone would score."""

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
    """In percent. `confusion` has a row for each label, and a column for each answer."""

    images: int
    accuracy: float
    source_alone: float
    per_class: dict[str, dict[str, float | None]]
    confusion: list[list[int]]


def score_classifier(
    rows: Sequence[RadiographRow], classifier: Classifier, known: Sequence[RadiographRow]
) -> ClassScores:
    """`known` are the rows from which the source's guess is learnt."""
    check_known_answer(classifier)
    with thread_pool() as pool:
        answers = pool.map(
            lambda row: classifier.probabilities(row.load(classifier.manifest.side)).argmax(), rows
        )
        confusion = confusion_matrix([CLASSES.index(row.label) for row in rows], list(answers))
    accuracy = 100 * float(np.trace(confusion)) / len(rows)
    return ClassScores(
        len(rows), accuracy, source_alone(rows, known), per_class(confusion), confusion
    )


def confusion_matrix(labels: ArrayLike, answers: ArrayLike) -> list[list[int]]:
    pairs = np.asarray(labels, np.intp) * len(CLASSES) + np.asarray(answers, np.intp)
    matrix: list[list[int]] = (
        np.bincount(pairs, minlength=len(CLASSES) ** 2).reshape(len(CLASSES), -1).tolist()
    )
    return matrix


def per_class(confusion: ArrayLike) -> dict[str, dict[str, float | None]]:
    """Paper 3's measures, each class against the rest, and precision and F-score. None where one is undefined."""
    matrix = np.asarray(confusion)
    hits, labelled, answered, total = (
        np.diag(matrix),
        matrix.sum(axis=1),
        matrix.sum(axis=0),
        matrix.sum(),
    )
    rejected = total - labelled - answered + hits
    fractions = {
        "sensitivity": (hits, labelled),
        "specificity": (rejected, total - labelled),
        "accuracy": (hits + rejected, np.full_like(hits, total)),
        "precision": (hits, answered),
        "f_score": (2 * hits, labelled + answered),
    }
    return {
        label: {
            name: float(100 * part[i] / whole[i]) if whole[i] else None
            for name, (part, whole) in fractions.items()
        }
        for i, label in enumerate(CLASSES)
    }


def source_alone(rows: Sequence[RadiographRow], known: Sequence[RadiographRow]) -> float:
    """The accuracy of answering, without a look at the image, with the commonest label of its source.

    For a source that `known` lacks, that label is taken from `rows` themselves.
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
