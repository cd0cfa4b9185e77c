"""Class probabilities for a chest X-ray, from a bundle that its user trained."""

import io
from functools import lru_cache
from os import PathLike
from typing import Literal

import numpy as np
from pydantic import BaseModel, JsonValue, PositiveInt

from pandfog.errors import BundleError
from pandfog.image.arrays import Bytes, Floats
from pandfog.inference.bundle import (
    CLASSIFIER,
    KNOWN_ANSWER,
    Archive,
    Bundle,
    is_shipped,
    kind_of,
    load_bundle,
    read_bundle,
)
from pandfog.inference.runtime import run_network
from pandfog.scans import require_exists
from pandfog.xray.radiograph import network_image, read_radiograph

CLASSES = ("normal", "pneumonia", "covid")
KNOWN_ANSWER_TOLERANCE = 0.001
NOTICE = "Research software, not a medical device. These are a model's scores, and no diagnosis."


class ClassifierManifest(BaseModel, frozen=True):
    """`bundle.json` of an X-ray classifier."""

    format_version: Literal[1] = 1
    kind: Literal["xray-classification"] = "xray-classification"
    name: str
    side: PositiveInt
    labels: tuple[str, ...] = CLASSES
    licence: str
    provenance: dict[str, JsonValue]


class Classifier(Archive[ClassifierManifest]):
    """A bundle whose network classifies chest X-rays."""

    kind, manifest_type = CLASSIFIER, ClassifierManifest

    def probabilities(self, grey: Bytes) -> Floats:
        """The probability of each of the manifest's labels, for one prepared radiograph."""
        logits = run_network(network_image(grey), self)
        odds = np.exp(logits - logits.max())
        return np.asarray(odds / odds.sum(), np.float32)


class Classification(BaseModel, frozen=True):
    """The probability of each class, with any warnings and the hash of the model."""

    probabilities: dict[str, float]
    warnings: tuple[str, ...]
    model: str
    notice: str = NOTICE


def load_either(path: str | PathLike[str] | None) -> Bundle | Classifier:
    """Load a bundle of either kind, or the shipped one for None or the word "shipped"."""
    return load_bundle() if path is None or is_shipped(path) else either(read_bundle(path))


def either(content: bytes) -> Bundle | Classifier:
    """Open a bundle as the kind that its manifest states."""
    return (Classifier if kind_of(content) == CLASSIFIER else Bundle).from_bytes(content)


def classify(
    radiograph: str | PathLike[str], *, model: str | PathLike[str] | Classifier
) -> Classification:
    """Score one chest X-ray.

    Args:
        radiograph: a DICOM, PNG or JPEG file.
        model: a classifier's bundle or its path. PANDFOG ships no classifier.

    Returns:
        The probability of each class, and warnings about the image.

    Raises:
        ScanError: if the file is missing, damaged, too large or not a radiograph.
        UnreadableError: if the system keeps the file from being read.
        BundleError: if the model can't be loaded, is for CT, or gets its known answer wrong.
    """
    classifier = model if isinstance(model, Classifier) else Classifier.load(model)
    check_known_answer(classifier)
    image = read_radiograph(require_exists(radiograph), classifier.manifest.side)
    scores = zip(
        classifier.manifest.labels, classifier.probabilities(image.grey).tolist(), strict=True
    )
    return Classification(
        probabilities=dict(scores), warnings=image.warnings, model=classifier.sha256
    )


@lru_cache(maxsize=2)
def check_known_answer(classifier: Classifier) -> None:
    """Refuse a bundle that this machine runs wrongly."""
    with np.load(io.BytesIO(classifier.member(KNOWN_ANSWER))) as known:
        error = abs(classifier.probabilities(known["grey"]) - known["probabilities"]).max()
    if not error <= KNOWN_ANSWER_TOLERANCE:
        raise BundleError(
            f"The model {classifier.sha256[:12]} gets its known answer wrong on this machine",
            "Install onnxruntime again, or export the bundle again.",
        )
