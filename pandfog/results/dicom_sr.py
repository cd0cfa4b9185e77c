"""The figures as a TID 1500 measurement report. No clinician has verified it, and it says so."""

from pathlib import Path

import highdicom as hd
import pydicom
from pydicom.dataset import Dataset
from pydicom.sr.coding import Code

from pandfog.results.dicom_seg import SEGMENTS
from pandfog.results.dicom_study import SOFTWARE, Study, new_uid
from pandfog.results.report import LungFigures, Report

SCHEME = "99PANDFOG"
DEVICE_UID = "2.25.231841702937746160451871243598311502913"
MILLILITRE, PERCENT = Code("ml", "UCUM", "milliliter"), Code("%", "UCUM", "percent")
COMMENT = Code("121106", "DCM", "Comment")
FIGURES = {
    "volume_ml": (Code("118565006", "SCT", "Volume"), MILLILITRE),
    "ground_glass_ml": (Code("GG-VOLUME", SCHEME, "Ground glass volume"), MILLILITRE),
    "consolidation_ml": (Code("CONS-VOLUME", SCHEME, "Consolidation volume"), MILLILITRE),
    "involved_percent": (Code("INVOLVED", SCHEME, "Share of lung with opacity"), PERCENT),
}


def write_measurements(path: Path, report: Report, segmentation: Dataset, study: Study, replaces: Path | None) -> None:
    source_series = hd.sr.SourceSeriesForSegmentation(study.identity.series_uid)
    groups = [
        hd.sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
            hd.sr.TrackingIdentifier(new_uid(), segment.label),
            referenced_segment=hd.sr.ReferencedSegment(
                segmentation.SOPClassUID, segmentation.SOPInstanceUID, number, source_series=source_series
            ),
            finding_type=segment.kind,
            measurements=_measurements(lung),
        )
        for number, (segment, lung) in enumerate(
            zip(SEGMENTS, (report.lungs.right, report.lungs.left), strict=False), 1
        )
    ]
    device = hd.sr.ObserverContext(
        hd.sr.CodedConcept("121007", "DCM", "Device"),
        hd.sr.DeviceObserverIdentifyingAttributes(DEVICE_UID, name=SOFTWARE),
    )
    content = hd.sr.MeasurementReport(
        hd.sr.ObservationContext(observer_device_context=device),
        procedure_reported=Code("24627-2", "LN", "CT Chest"),
        imaging_measurements=[*groups, _both_lungs(report)],
    )
    evidence = study.stand_in()
    for keyword in ("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID"):
        evidence.add(segmentation[keyword])
    document = hd.sr.ComprehensiveSR(
        evidence=[evidence],
        content=content[0],
        is_complete=True,
        is_verified=False,
        previous_versions=[pydicom.dcmread(replaces)] if replaces else None,
        **study.new_series(9002, "PANDFOG measurements (research)"),
    )
    scheme = Dataset()
    scheme.CodingSchemeDesignator, scheme.CodingSchemeName = SCHEME, "PANDFOG's own codes"
    document.CodingSchemeIdentificationSequence = [scheme]
    study.save(document, path)


def _both_lungs(report: Report) -> hd.sr.MeasurementsAndQualitativeEvaluations:
    severity = report.severity
    grade = Code("WITHHELD" if severity.ct_grade is None else f"GRADE-{severity.ct_grade}", SCHEME, severity.headline)
    group = hd.sr.MeasurementsAndQualitativeEvaluations(
        hd.sr.TrackingIdentifier(new_uid(), "Both lungs"),
        finding_type=Code("39607008", "SCT", "Lung"),
        measurements=_measurements(report.lungs.total),
        qualitative_evaluations=[hd.sr.QualitativeEvaluation(Code("GRADE", SCHEME, "CT grade"), grade)],
    )
    for remark in (*report.cautions(), report.source.choice, f"Model {report.model.name} {report.model.sha256}"):
        if remark:
            group[0].ContentSequence.append(hd.sr.TextContentItem(COMMENT, remark, "CONTAINS"))
    return group


def _measurements(lung: LungFigures) -> list[hd.sr.Measurement]:
    values = lung.model_dump()
    return [
        hd.sr.Measurement(name, values[key], unit) for key, (name, unit) in FIGURES.items() if values[key] is not None
    ]
