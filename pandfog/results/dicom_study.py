"""What all DICOM objects of one result share: the patient, the study, and the software that made them."""

import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydicom import config, uid
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import DataElement
from pydicom.dataset import Dataset
from pydicom.valuerep import format_number_as_ds

from pandfog.source import IDENTITY_KEYWORDS, Identity, PlaneReference

SOFTWARE, CHARACTER_SET = "PANDFOG", "ISO_IR 192"
COPIED = (
    "patient_name",
    "patient_id",
    "issuer",
    "birth_date",
    "sex",
    "study_date",
    "study_time",
    "study_id",
    "study_description",
    "accession_number",
    "study_uid",
)
OPTIONAL = ("issuer", "study_description")
FORMS = {"birth_date": r"\d{8}", "study_date": r"\d{8}", "study_time": r"\d{2,6}(\.\d{1,6})?", "sex": "[MFO]"}


class Study:
    """highdicom builds each object for a blank patient, and `save` then fills in the real one as the source has it.

    So a source that bends the standard still gets results in its study, and no warning quotes a name.
    """

    def __init__(self, identity: Identity) -> None:
        uids = {key: getattr(identity, key) for key in ("study_uid", "series_uid", "frame_of_reference_uid")}
        unusable = [key for key, value in uids.items() if not re.fullmatch(r"[!-\[\]-~]+", value)]
        self.identity = identity.model_copy(update={key: new_uid() for key in unusable})
        self.version = version("pandfog")

    def new_series(self, number: int, description: str) -> dict[str, Any]:
        """highdicom's arguments for a series of one object."""
        return {
            "series_instance_uid": new_uid(),
            "series_number": number,
            "sop_instance_uid": new_uid(),
            "instance_number": 1,
            "series_description": description,
            "manufacturer": SOFTWARE,
            "manufacturer_model_name": SOFTWARE,
            "software_versions": self.version,
            "device_serial_number": "0",
        }

    def stand_in(self, reference: PlaneReference | None = None) -> Dataset:
        """As much of a source image's header as highdicom reads."""
        image = Dataset()
        for keyword in (
            "PatientName",
            "PatientID",
            "PatientBirthDate",
            "PatientSex",
            "StudyDate",
            "StudyTime",
            "StudyID",
            "AccessionNumber",
        ):
            setattr(image, keyword, "")
        put(image, "StudyInstanceUID", self.identity.study_uid)
        put(image, "SeriesInstanceUID", self.identity.series_uid)
        put(image, "FrameOfReferenceUID", self.identity.frame_of_reference_uid)
        put(image, "SOPInstanceUID", (reference and reference.sop_instance_uid) or new_uid())
        image.SOPClassUID, image.Modality, image.PositionReferenceIndicator = uid.CTImageStorage, "CT", ""
        return image

    def save(self, dataset: Dataset, path: Path) -> None:
        dataset.SpecificCharacterSet = CHARACTER_SET
        for field in COPIED:
            value = getattr(self.identity, field)
            if value or field not in OPTIONAL:
                put(dataset, IDENTITY_KEYWORDS[field], value if re.fullmatch(FORMS.get(field, "(?s).*"), value) else "")
        dataset.save_as(path, enforce_file_format=True)


def put(dataset: Dataset, keyword: str, value: str) -> None:
    dataset.add(unchecked(keyword, value))


def unchecked(keyword: str, value: object) -> DataElement:
    """For a value that comes from the source, which may bend the standard."""
    return DataElement(keyword, dictionary_VR(keyword), value, validation_mode=config.IGNORE)


def decimals(*values: float) -> list[str]:
    return [format_number_as_ds(round(float(value), 8)) for value in values]


def new_uid() -> str:
    return uid.generate_uid(prefix=None)
