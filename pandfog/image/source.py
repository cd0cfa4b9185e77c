"""What is known of a scan besides its voxels.

It is written to the result folder, and never to a zarr store, a message or a log.
"""

import re
from typing import Literal, Self
from uuid import uuid4

from pydantic import BaseModel

from pandfog.image.patient import Patient

SHARP_KERNEL = re.compile(
    r"BONE|LUNG|EDGE|SHARP|^Y?[CDL]$|^Y[AB]$|^[A-Z]{1,2}[5-9]\d|^FC(3|5|8)\d", re.IGNORECASE
)
"""The names that GE, Philips, Siemens and Canon give their sharp kernels."""
SOFTWARE = "PANDFOG"
"""The manufacturer of the DICOM objects that we write."""
IDENTITY_KEYWORDS = {
    "patient_name": "PatientName",
    "patient_id": "PatientID",
    "issuer": "IssuerOfPatientID",
    "birth_date": "PatientBirthDate",
    "sex": "PatientSex",
    "study_date": "StudyDate",
    "study_time": "StudyTime",
    "study_id": "StudyID",
    "study_description": "StudyDescription",
    "accession_number": "AccessionNumber",
    "referring_physician": "ReferringPhysicianName",
    "study_uid": "StudyInstanceUID",
    "series_uid": "SeriesInstanceUID",
    "series_number": "SeriesNumber",
    "series_description": "SeriesDescription",
    "frame_of_reference_uid": "FrameOfReferenceUID",
    "position_reference": "PositionReferenceIndicator",
}


class Identity(Patient, frozen=True):
    """Whose scan this is. Dates are DICOM's, YYYYMMDD."""

    name: str = ""
    """The name of the file or folder."""
    study_date: str = ""
    study_time: str = ""
    study_id: str = ""
    study_description: str = ""
    accession_number: str = ""
    referring_physician: str = ""
    study_uid: str = ""
    series_uid: str = ""
    series_number: str = ""
    series_description: str = ""
    frame_of_reference_uid: str = ""
    position_reference: str = ""


class PlaneReference(BaseModel, frozen=True):
    """The DICOM image that a plane came from."""

    series_uid: str = ""
    sop_class_uid: str
    sop_instance_uid: str
    frame_number: int | None
    position_mm: tuple[float, float, float]


class LossyCompression(BaseModel, frozen=True):
    """What the source says about the lossy compression of its pixels."""

    ratios: tuple[float, ...] = ()
    methods: tuple[str, ...] = ()


class Source(BaseModel, frozen=True):
    """Where a volume came from, whose it is, and how it was acquired."""

    format: Literal["dicom", "nifti", "nrrd", "metaimage", "array"] = "array"
    identity: Identity = Identity()
    age_years: float | None = None
    scanner: str = ""
    """Its manufacturer and model."""
    kernel: str = ""
    slice_thickness_mm: float | None = None
    tube_kv: float | None = None
    contrast: bool | None = None
    """None where the scan does not say."""
    lossy: LossyCompression | None = None
    series_uids: tuple[str, ...] = ()
    """The UID of every CT series that came with it, chosen or not."""
    choice: str = ""
    """Why this series was chosen, where there were several."""
    fingerprint: str = ""
    """A hash that tells this copy of the scan from any other."""
    warnings: tuple[str, ...] = ()
    references: tuple[PlaneReference, ...] = ()
    nifti_header: str = ""
    """A header in hex, with the input's own shape, units, qform and sform, but none of its text."""

    def deidentified(self, code: str = "") -> Self:
        """Return a copy with no name or date, `code` as its id, and random UIDs for its images."""
        uids = {reference.sop_instance_uid: f"2.25.{uuid4().int}" for reference in self.references}
        references = tuple(
            r.model_copy(update={"sop_instance_uid": uids[r.sop_instance_uid], "series_uid": ""})
            for r in self.references
        )
        return self.model_copy(
            update={
                "identity": Identity(patient_id=code),
                "age_years": None,
                "series_uids": (),
                "references": references,
            }
        )
