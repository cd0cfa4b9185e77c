"""The figures as a TID 1500 measurement report. No clinician has verified it, and it says so."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pydicom
from pydicom import uid
from pydicom.dataset import Dataset

from pandfog.image.source import SOFTWARE
from pandfog.results.dicom.items import Value, code, decimals, item
from pandfog.results.dicom.segmentation import SEGMENTS
from pandfog.results.dicom.study import Study, new_uid
from pandfog.results.report import LungFigures, Report

SCHEME = "99PANDFOG"
DEVICE_UID = "2.25.231841702937746160451871243598311502913"
MILLILITRE, PERCENT = code("ml", "UCUM", "milliliter"), code("%", "UCUM", "percent")
FIGURES = {
    "volume_ml": (code("118565006", "SCT", "Volume"), MILLILITRE),
    "ground_glass_ml": (code("GG-VOLUME", SCHEME, "Ground glass volume"), MILLILITRE),
    "consolidation_ml": (code("CONS-VOLUME", SCHEME, "Consolidation volume"), MILLILITRE),
    "involved_percent": (code("INVOLVED", SCHEME, "Share of lung with opacity"), PERCENT),
}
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
    groups = [*_each_lung(report, segmentation, study), _both_lungs(report)]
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
        VerificationFlag="UNVERIFIED",
        PreliminaryFlag="PRELIMINARY",
        CodingSchemeIdentificationSequence=[
            item(CodingSchemeDesignator=SCHEME, CodingSchemeName="PANDFOG's own codes")
        ],
        ReferencedPerformedProcedureStepSequence=[],
        PerformedProcedureCodeSequence=[],
        CurrentRequestedProcedureEvidenceSequence=citing([segmentation]),
        PredecessorDocumentsSequence=citing(map(pydicom.dcmread, replaces)) or None,
        **container(_dcm("126000", "Imaging Measurement Report"), "1500", content),
    )


def _each_lung(report: Report, segmentation: Dataset, study: Study) -> Iterator[bytes]:
    for number, (segment, lung) in enumerate(
        zip(SEGMENTS, (report.lungs.right, report.lungs.left), strict=False), 1
    ):
        outline = [item(ReferencedSegmentNumber=number, **reference(segmentation))]
        where = (
            _entry("IMAGE", _dcm("121191", "Referenced Segment"), outline),
            _entry(
                "UIDREF",
                _dcm("121232", "Source Series for Segmentation"),
                study.identity.series_uid,
            ),
        )
        yield _group("1411", segment.label, segment.kind, lung, *where)


def _both_lungs(report: Report) -> bytes:
    severity = report.severity
    grade = code(
        "WITHHELD" if severity.ct_grade is None else f"GRADE-{severity.ct_grade}",
        SCHEME,
        severity.headline,
    )
    remarks = (
        *report.cautions(),
        report.source.choice,
        f"Model {report.model.name} {report.model.sha256}",
    )
    comments = (_entry("TEXT", _dcm("121106", "Comment"), remark) for remark in remarks if remark)
    graded = _entry("CODE", code("GRADE", SCHEME, "CT grade"), grade)
    return _group(
        "1501", "Both lungs", code("39607008", "SCT", "Lung"), report.lungs.total, graded, *comments
    )


def _group(
    template: str, name: str, finding: list[bytes], lung: LungFigures, *more: bytes
) -> bytes:
    content = [
        _entry("TEXT", _dcm("112039", "Tracking Identifier"), name, CONTEXT),
        _entry("UIDREF", _dcm("112040", "Tracking Unique Identifier"), new_uid(), CONTEXT),
        _entry("CODE", _dcm("121071", "Finding"), finding),
    ]
    for key, (measure, unit) in FIGURES.items():
        if (value := getattr(lung, key)) is not None:
            measured = item(
                MeasurementUnitsCodeSequence=unit,
                FloatingPointValue=value,
                NumericValue=decimals(value),
            )
            content.append(_entry("NUM", measure, [measured]))
    return item(
        RelationshipType=CONTAINS,
        **container(_dcm("125007", "Measurement Group"), template, [*content, *more]),
    )


def container(name: list[bytes], template: str | None, content: list[bytes]) -> dict[str, Any]:
    return {
        "ValueType": "CONTAINER",
        "ConceptNameCodeSequence": name,
        "ContinuityOfContent": "CONTINUOUS",
        "ContentTemplateSequence": template
        and [item(MappingResource="DCMR", TemplateIdentifier=template)],
        "ContentSequence": content,
    }


def _entry(kind: str, name: list[bytes], value: Value, relationship: str = CONTAINS) -> bytes:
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
    return {
        "ReferencedSOPClassUID": other.SOPClassUID,
        "ReferencedSOPInstanceUID": other.SOPInstanceUID,
    }


def _dcm(value: str, meaning: str) -> list[bytes]:
    return code(value, "DCM", meaning)
