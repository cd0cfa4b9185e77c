"""Telling a PACS that a result must not be used.

Both objects go where the result went, under the patient that it had. If that was the wrong patient,
neither names the right one.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import pydicom
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.valuerep import DT

from pandfog.results.dicom import measurements as dicom_sr
from pandfog.results.dicom.items import code, item
from pandfog.results.dicom.study import Study
from pandfog.results.dicom.summary import write_withdrawn
from pandfog.results.folder import DICOM_FILES
from pandfog.scans.dicom import identity_of
from pandfog.storage.ownership import move_in, scratch_in

NOTICE, REJECTION_NOTE = "withdrawn.dcm", "rejection.dcm"
SAFETY = code("113037", "DCM", "Rejected for Patient Safety Reasons")
QUALITY = code("113001", "DCM", "Rejected for Quality Reasons")
Reason = Literal["wrong patient", "replaced", "rejected"]
REASONS: dict[Reason, tuple[str, list[bytes]]] = {
    "wrong patient": (
        "The images of this study were sent again with other patient details.",
        SAFETY,
    ),
    "replaced": ("The approved result was made from other images than those now chosen.", QUALITY),
    "rejected": ("A reader has rejected the outlines.", QUALITY),
}


def write_withdrawal(results: Sequence[Path], folder: Path, reason: Reason) -> list[Path]:
    """Write a picture for readers, and a rejection note for a PACS that can hide what it lists.

    Returns their paths, or none for results without DICOM objects. They are written only once, so
    that sending them again repeats the same objects.
    """
    withdrawn = [
        pydicom.dcmread(result / name, stop_before_pixels=True)
        for result in results
        for name in DICOM_FILES
        if (result / name).exists()
    ]
    paths = [folder / NOTICE, folder / REJECTION_NOTE] if withdrawn else []
    if not all(map(Path.exists, paths)):
        study = Study(identity_of(withdrawn[0], folder))
        words, title = REASONS[reason]
        made = max(DT(other.ContentDate + other.ContentTime) for other in withdrawn)
        with scratch_in(folder) as stage:
            write_withdrawn(stage / NOTICE, words, made, study)
            _write_rejection_note(stage / REJECTION_NOTE, withdrawn, title, study)
            move_in([stage / NOTICE, stage / REJECTION_NOTE], folder)
    return paths


def _write_rejection_note(
    path: Path, withdrawn: Sequence[Dataset], title: list[bytes], study: Study
) -> None:
    """Write a key object selection, as in IHE's Imaging Object Change Management."""
    content = [
        item(
            RelationshipType=dicom_sr.CONTAINS,
            ValueType="IMAGE" if "Rows" in other else "COMPOSITE",
            ReferencedSOPSequence=[item(**dicom_sr.reference(other))],
        )
        for other in withdrawn
    ]
    study.write(
        path,
        SOPClassUID=uid.KeyObjectSelectionDocumentStorage,
        Modality="KO",
        SeriesNumber=9005,
        SeriesDescription="PANDFOG: result withdrawn",
        ReferencedPerformedProcedureStepSequence=[],
        CurrentRequestedProcedureEvidenceSequence=dicom_sr.citing(withdrawn),
        **dicom_sr.container(title, "2010", content),
    )
