"""What all DICOM objects of one result share: the patient, the study, and the software that made them.

They are written without highdicom, which parses 22 MB of tables for the first. The tests have it read them.
"""

import re
from datetime import datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset

from pandfog.image.source import IDENTITY_KEYWORDS, SOFTWARE, Identity, LossyCompression
from pandfog.results.dicom.items import CHARACTER_SET, ENCODINGS, Value, decimals, element

IMPLEMENTATION_UID = uid.UID("2.25.148310586410593285021364707190428816355")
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
    "referring_physician",
    "study_uid",
)
OPTIONAL = ("issuer", "study_description")
FORMS = {
    "birth_date": r"\d{8}",
    "study_date": r"\d{8}",
    "study_time": r"\d{2,6}(\.\d{1,6})?",
    "sex": "[MFO]",
}


class Study:
    """The patient is copied as the source has it, so one that bends the standard still gets results in its study."""

    def __init__(self, identity: Identity) -> None:
        uids = {
            key: getattr(identity, key)
            for key in ("study_uid", "series_uid", "frame_of_reference_uid")
        }
        unusable = [key for key, value in uids.items() if not is_uid(value)]
        self.identity = identity.model_copy(update={key: new_uid() for key in unusable})

    def write(self, path: Path, pixels: Any = None, **values: Value) -> Dataset:
        """A new series of one object. `pixels` are bytes, or a file of them."""
        dataset, now = Dataset(), datetime.now().astimezone()
        day, time = f"{now:%Y%m%d}", f"{now:%H%M%S.%f}"
        common: dict[str, Value] = {
            "SpecificCharacterSet": CHARACTER_SET,
            "SOPInstanceUID": new_uid(),
            "SeriesInstanceUID": new_uid(),
            "InstanceNumber": 1,
            "InstanceCreationDate": day,
            "InstanceCreationTime": time,
            "ContentDate": day,
            "ContentTime": time,
            "Manufacturer": SOFTWARE,
            "ManufacturerModelName": SOFTWARE,
            "DeviceSerialNumber": "0",
            "SoftwareVersions": release(),
        }
        for field in COPIED:
            if (text := getattr(self.identity, field)) or field not in OPTIONAL:
                common[IDENTITY_KEYWORDS[field]] = (
                    text if re.fullmatch(FORMS.get(field, "(?s).*"), text) else ""
                )
        for keyword, value in (common | values).items():
            if value is not None:
                dataset[keyword] = element(keyword, value)
        if pixels:
            dataset.add_new("PixelData", "OB", pixels)
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        dataset.file_meta.ImplementationClassUID = IMPLEMENTATION_UID
        dataset.set_original_encoding(
            False, True, ENCODINGS
        )  # or pydicom would parse the sequences again
        dataset.save_as(path, enforce_file_format=True)
        return dataset


def compression_history(lossy: LossyCompression | None) -> dict[str, Any]:
    """An image derived from lossy ones must say so too."""
    if not lossy:
        return {"LossyImageCompression": "00"}
    return {
        "LossyImageCompression": "01",
        "LossyImageCompressionRatio": decimals(*lossy.ratios) or None,
        "LossyImageCompressionMethod": lossy.methods or None,
    }


@cache
def release() -> str:
    return version("pandfog")


def is_uid(value: str) -> bool:
    """Whether it can be written as one UID, however it bends the standard."""
    return bool(re.fullmatch(r"[!-\[\]-~]+", value))


def new_uid() -> str:
    return uid.generate_uid(prefix=None)
