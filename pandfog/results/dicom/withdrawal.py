"""Telling a PACS that a result was filed under the wrong patient.

Both objects go where the result went, under the patient that it had. Neither names the right one.
"""

from collections.abc import Sequence
from pathlib import Path

import pydicom
from pydicom import uid
from pydicom.dataset import Dataset

from pandfog.results.dicom import measurements as dicom_sr
from pandfog.results.dicom.items import code, item
from pandfog.results.dicom.study import Study
from pandfog.results.dicom.summary import write_withdrawn
from pandfog.results.folder import DICOM_FILES
from pandfog.scans.dicom import identity_of
from pandfog.storage.ownership import move_in, scratch_in

NOTICE, REJECTION_NOTE = "withdrawn.dcm", "rejection.dcm"


def write_withdrawal(result: Path, folder: Path) -> list[Path]:
    """Write a picture for readers, and a rejection note for a PACS that can hide what it lists.

    Returns their paths, or none for a result without DICOM objects. They are written only once, so
    that sending them again repeats the same objects.
    """
    withdrawn = [
        pydicom.dcmread(result / name, stop_before_pixels=True)
        for name in DICOM_FILES
        if (result / name).exists()
    ]
    paths = [folder / NOTICE, folder / REJECTION_NOTE] if withdrawn else []
    if not all(map(Path.exists, paths)):
        study = Study(identity_of(withdrawn[0], result))
        with scratch_in(folder) as stage:
            write_withdrawn(stage / NOTICE, study)
            _write_rejection_note(stage / REJECTION_NOTE, withdrawn, study)
            move_in([stage / NOTICE, stage / REJECTION_NOTE], folder)
    return paths


def _write_rejection_note(path: Path, withdrawn: Sequence[Dataset], study: Study) -> None:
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
        **dicom_sr.container(
            code("113037", "DCM", "Rejected for Patient Safety Reasons"), "2010", content
        ),
    )
