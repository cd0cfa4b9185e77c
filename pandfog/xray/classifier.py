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
    SHIPPED,
    Archive,
    Bundle,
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
    format_version: Literal[1] = 1
    kind: Literal["xray-classification"] = "xray-classification"
    name: str
    side: PositiveInt
    labels: tuple[str, ...] = CLASSES
    licence: str
    provenance: dict[str, JsonValue]


class Classifier(Archive[ClassifierManifest]):
    kind, manifest_type = CLASSIFIER, ClassifierManifest

    def probabilities(self, grey: Bytes) -> Floats:
        logits = run_network(network_image(grey), self)
        odds = np.exp(logits - logits.max())
        return np.asarray(odds / odds.sum(), np.float32)


class Classification(BaseModel, frozen=True):
    probabilities: dict[str, float]
    warnings: tuple[str, ...]
    model: str
    notice: str = NOTICE


def load_either(path: str | PathLike[str] | None) -> Bundle | Classifier:
    """As `load_bundle`, for commands that take both kinds."""
    return load_bundle() if path is None or str(path) == SHIPPED else either(read_bundle(path))


def either(content: bytes) -> Bundle | Classifier:
    return (Classifier if kind_of(content) == CLASSIFIER else Bundle).from_bytes(content)


def classify(
    radiograph: str | PathLike[str], *, model: str | PathLike[str] | Classifier
) -> Classification:
    """Score one DICOM, PNG or JPEG file. Raises a `PandfogError` for a CT, or for a bundle of the other kind."""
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
