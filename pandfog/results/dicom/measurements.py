"""The figures as a TID 1500 measurement report. It is verified once a reader has approved it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pydicom
from pydicom import uid
from pydicom.dataset import Dataset

from pandfog.analysis.measurements import LungFigures
from pandfog.image.lobes import FIVE_LOBES
from pandfog.image.segments import EFFUSION, LEFT_LUNG, PRIVATE_SCHEME, RIGHT_LUNG
from pandfog.image.source import SOFTWARE
from pandfog.results.dicom.items import Value, code, decimals, item
from pandfog.results.dicom.study import Study, new_uid
from pandfog.results.report import Report
from pandfog.results.review import Review

DEVICE_UID = "2.25.231841702937746160451871243598311502913"
MILLILITRE, PERCENT = code("ml", "UCUM", "milliliter"), code("%", "UCUM", "percent")
VOLUME = code("118565006", "SCT", "Volume")
EFFUSION_VOLUME = code("EFFUSION-VOLUME", PRIVATE_SCHEME, "Pleural effusion volume")
INVOLVED = code("INVOLVED", PRIVATE_SCHEME, "Share of lung with opacity")
HOUNSFIELD, POINTS = code("[hnsf'U]", "UCUM", "Hounsfield unit"), code("{score}", "UCUM", "score")
DENSITIES = {
    "mean_hu": ("MEAN-HU", "Mean attenuation", HOUNSFIELD),
    "low_attenuation_percent": ("LOW-ATTENUATION", "Share of lung below -950 HU", PERCENT),
    "well_aerated_percent": ("WELL-AERATED", "Share of lung from -950 to -700 HU", PERCENT),
    "peripheral_percent": ("PERIPHERAL", "Share of opacity near the chest wall", PERCENT),
}
CT_SCORE = code("CT-SCORE", PRIVATE_SCHEME, "CT severity score, of 25")
LOBE_SCORE = code("LOBE-SCORE", PRIVATE_SCHEME, "Lobe score, of 5")
CONTAINS, MODIFIER, CONTEXT = "CONTAINS", "HAS CONCEPT MOD", "HAS OBS CONTEXT"
VALUE_KEYWORDS = {
    "CODE": "ConceptCodeSequence",
    "TEXT": "TextValue",
    "UIDREF": "UID",
    "NUM": "MeasuredValueSequence",
    "IMAGE": "ReferencedSOPSequence",
}


def write_measurements(
    path: Path, report: Report, segmentation: Dataset, study: Study, replaces: Sequence[Path]
) -> None:
    """Write the structured report, which cites the segmentation and the reports it replaces."""
    groups = [
        *_segment_groups(report, segmentation, study),
        _both_lungs(report),
        *_lobe_groups(report),
    ]
    language = code("en-US", "RFC5646", "English (United States)")
    content = [
        _entry(
            "CODE", _dcm("121049", "Language of Content Item and Descendants"), language, MODIFIER
        ),
        _entry("CODE", _dcm("121005", "Observer Type"), _dcm("121007", "Device"), CONTEXT),
        _entry("UIDREF", _dcm("121012", "Device Observer UID"), DEVICE_UID, CONTEXT),
        _entry("TEXT", _dcm("121013", "Device Observer Name"), SOFTWARE, CONTEXT),
        _entry(
            "CODE",
            _dcm("121058", "Procedure reported"),
            code("24627-2", "LN", "CT Chest"),
            MODIFIER,
        ),
        item(
            RelationshipType=CONTAINS,
            **container(_dcm("126010", "Imaging Measurements"), None, groups),
        ),
    ]
    study.write(
        path,
        SOPClassUID=uid.ComprehensiveSRStorage,
        Modality="SR",
        SeriesNumber=9002,
        SeriesDescription="PANDFOG measurements (research)",
        CompletionFlag="COMPLETE",
        **_verification(report.review),
        CodingSchemeIdentificationSequence=[
            item(CodingSchemeDesignator=PRIVATE_SCHEME, CodingSchemeName="PANDFOG's own codes")
        ],
        ReferencedPerformedProcedureStepSequence=[],
        PerformedProcedureCodeSequence=[],
        CurrentRequestedProcedureEvidenceSequence=citing([segmentation]),
        PredecessorDocumentsSequence=citing(map(pydicom.dcmread, replaces)) or None,
        **container(_dcm("126000", "Imaging Measurement Report"), "1500", content),
    )


def _verification(review: Review) -> dict[str, Value]:
    """The attributes that say whether the report is verified, and by whom."""
    if review.state != "approved" or not (review.by and review.at):
        return {"VerificationFlag": "UNVERIFIED", "PreliminaryFlag": "PRELIMINARY"}
    observer = item(
        # These characters divide a DICOM name, which has room for 64 bytes.
        VerifyingObserverName=re.sub(r"[\\^=]", " ", review.by)
        .encode()[:64]
        .decode(errors="ignore"),
        VerifyingObserverIdentificationCodeSequence=[],
        VerifyingOrganization=f"{SOFTWARE} gateway",
        VerificationDateTime=f"{review.at:%Y%m%d%H%M%S%z}",
    )
    return {
        "VerificationFlag": "VERIFIED",
        "PreliminaryFlag": "FINAL",
        "VerifyingObserverSequence": [observer],
    }


def _segment_groups(report: Report, segmentation: Dataset, study: Study) -> Iterator[bytes]:
    """Yield a measurement group for each lung and for each segment outside the lungs.

    A lung's group also has the figures of the segments that lie in it, and of its effusion.
    """
    lungs = {RIGHT_LUNG.key: report.lungs.right, LEFT_LUNG.key: report.lungs.left}
    series = _dcm("121232", "Source Series for Segmentation")
    for number, segment in enumerate(report.segments, 1):
        if segment.parent or segment.mask == EFFUSION:
            continue
        outline = [item(ReferencedSegmentNumber=number, **reference(segmentation))]
        content = [
            *_figures(report, lungs.get(segment.key), segment.volume_ml),
            _entry("IMAGE", _dcm("121191", "Referenced Segment"), outline),
            _entry("UIDREF", series, study.identity.series_uid),
        ]
        yield _group("1411", segment.name, code(*segment.type), content)


def _both_lungs(report: Report) -> bytes:
    """The measurement group of both lungs together, with the grade and the cautions."""
    severity = report.severity
    grade = code(
        "WITHHELD" if severity.ct_grade is None else f"GRADE-{severity.ct_grade}",
        PRIVATE_SCHEME,
        severity.headline,
    )
    remarks = (
        *report.cautions(),
        report.source.choice,
        f"Model {report.model.name} {report.model.sha256}",
    )
    comments = (_entry("TEXT", _dcm("121106", "Comment"), remark) for remark in remarks if remark)
    graded = _entry("CODE", code("GRADE", PRIVATE_SCHEME, "CT grade"), grade)
    total = report.lungs.total
    score = _score(CT_SCORE, severity.ct_score)
    content = [*_figures(report, total, total.volume_ml), *score, graded, *comments]
    return _group("1501", "Both lungs", code("39607008", "SCT", "Lung"), content)


def _lobe_groups(report: Report) -> Iterator[bytes]:
    """Yield a measurement group for each lobe, if there are lobes."""
    for lobe, (_, figures) in zip(FIVE_LOBES, report.lobes or (), strict=False):
        content = [
            *_figures(report, figures, figures.volume_ml),
            *_score(LOBE_SCORE, figures.score),
        ]
        yield _group("1501", f"{lobe.name} lobe", code(*lobe.code), content)


def _score(name: list[bytes], points: int | None) -> list[bytes]:
    return [] if points is None else [_number(name, points, POINTS)]


def _figures(report: Report, lung: LungFigures | None, volume_ml: float | None) -> Iterator[bytes]:
    """Yield a volume and, for a lung or a lobe, all its other figures."""
    if volume_ml is None:
        return
    yield _number(VOLUME, volume_ml, MILLILITRE)
    if not lung:
        return
    for segment in report.segments:
        if segment.parent and (inside_ml := lung.volume_of(segment)) is not None:
            name = code(
                segment.volume_code or segment.key, PRIVATE_SCHEME, f"{segment.name} volume"
            )
            yield _number(name, inside_ml, MILLILITRE)
    if lung.involved_percent is not None:
        yield _number(INVOLVED, lung.involved_percent, PERCENT)
    if lung.effusion_ml is not None:
        yield _number(EFFUSION_VOLUME, lung.effusion_ml, MILLILITRE)
    for key, (value, meaning, unit) in DENSITIES.items():
        if (figure := getattr(lung, key)) is not None:
            yield _number(code(value, PRIVATE_SCHEME, meaning), figure, unit)


def _number(name: list[bytes], value: float, unit: list[bytes]) -> bytes:
    measured = item(
        MeasurementUnitsCodeSequence=unit, FloatingPointValue=value, NumericValue=decimals(value)
    )
    return _entry("NUM", name, [measured])


def _group(template: str, name: str, finding: list[bytes], more: list[bytes]) -> bytes:
    content = [
        _entry("TEXT", _dcm("112039", "Tracking Identifier"), name, CONTEXT),
        _entry("UIDREF", _dcm("112040", "Tracking Unique Identifier"), new_uid(), CONTEXT),
        _entry("CODE", _dcm("121071", "Finding"), finding),
        *more,
    ]
    return item(
        RelationshipType=CONTAINS,
        **container(_dcm("125007", "Measurement Group"), template, content),
    )


def container(name: list[bytes], template: str | None, content: list[bytes]) -> dict[str, Any]:
    """The attributes of a CONTAINER content item."""
    return {
        "ValueType": "CONTAINER",
        "ConceptNameCodeSequence": name,
        "ContinuityOfContent": "CONTINUOUS",
        "ContentTemplateSequence": template
        and [item(MappingResource="DCMR", TemplateIdentifier=template)],
        "ContentSequence": content,
    }


def _entry(kind: str, name: list[bytes], value: Value, relationship: str = CONTAINS) -> bytes:
    """Encode a content item that has a name and one value."""
    return item(
        RelationshipType=relationship,
        ValueType=kind,
        ConceptNameCodeSequence=name,
        **{VALUE_KEYWORDS[kind]: value},
    )


def citing(objects: Iterable[Dataset]) -> list[bytes]:
    """References by study, series and instance. Each of our objects is a series of its own."""
    by_study = defaultdict(list)
    for other in objects:
        series = item(
            SeriesInstanceUID=other.SeriesInstanceUID,
            ReferencedSOPSequence=[item(**reference(other))],
        )
        by_study[other.StudyInstanceUID].append(series)
    return [
        item(StudyInstanceUID=study, ReferencedSeriesSequence=series)
        for study, series in by_study.items()
    ]


def reference(other: Dataset) -> dict[str, str]:
    """The attributes that refer to another DICOM object."""
    return {
        "ReferencedSOPClassUID": other.SOPClassUID,
        "ReferencedSOPInstanceUID": other.SOPInstanceUID,
    }


def _dcm(value: str, meaning: str) -> list[bytes]:
    return code(value, "DCM", meaning)
