"""DICOMweb's STOW-RS. Images are gathered into studies as the DICOM node's are."""

from mmap import ACCESS_READ, mmap
from typing import Annotated

import pydicom
from anyio import to_thread
from fastapi import APIRouter, HTTPException, Path, Request, Response
from pydicom.dataset import Dataset

from pandfog.errors import OutputError
from pandfog.scans.headers import CT_CLASSES, not_a_ct_slice
from pandfog.scans.tags import text
from pandfog_edge.telemetry import log_error
from pandfog_edge.web.auth.guard import Submitter, Visit
from pandfog_edge.web.context import Context, Here
from pandfog_edge.web.uploads import BINARY, Upload, received

NOT_SUPPORTED, OUT_OF_RESOURCES, OTHER_STUDY, CANNOT_UNDERSTAND = 0x0122, 0xA700, 0xA900, 0xC000
BODY = {
    "requestBody": {
        "required": True,
        "content": {'multipart/related; type="application/dicom"': {"schema": BINARY}},
    }
}

router = APIRouter(prefix="/dicomweb", tags=["dicomweb"])


class DicomJson(Response):
    media_type = "application/dicom+json"


@router.post("/studies", response_class=DicomJson, openapi_extra=BODY)
async def store(request: Request, here: Here, visit: Submitter) -> DicomJson:
    """Each study becomes a job once nothing more of it has come for `gateway.quiet_s`."""
    return await store_in_study(request, here, visit, "")


@router.post("/studies/{study}", response_class=DicomJson, openapi_extra=BODY)
async def store_in_study(
    request: Request,
    here: Here,
    visit: Submitter,
    study: Annotated[str, Path(pattern=r"^[0-9.]{1,64}$")],
) -> DicomJson:
    if not request.headers.get("content-type", "").lower().startswith("multipart/related"):
        raise HTTPException(415, 'STOW-RS takes multipart/related; type="application/dicom".')
    async with received(request, here, here.settings.max_upload_gb * 1e9) as upload:
        return await to_thread.run_sync(_store, here, visit, upload, study, limiter=here.reading)


def _store(here: Context, visit: Visit, upload: Upload, study: str) -> DicomJson:
    stored: list[Dataset] = []
    failed: list[Dataset] = []
    for part in upload.parts:
        item = Dataset()
        try:
            header = pydicom.dcmread(part.path, defer_size="64 KB")
            item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = (
                header.SOPClassUID,
                header.SOPInstanceUID,
            )
            if study and text(header, "StudyInstanceUID") != study:
                item.FailureReason = OTHER_STUDY
            elif header.SOPClassUID not in CT_CLASSES and not_a_ct_slice(header):
                item.FailureReason = NOT_SUPPORTED
            else:
                with (
                    part.path.open("rb") as file,
                    mmap(file.fileno(), 0, access=ACCESS_READ) as mapped,
                ):  # it may be large
                    visit.saw("sent", here.studies.receive(header, mapped))
        except Exception as error:  # pydicom's errors share no base class
            log_error("image refused", error)
            item.FailureReason = (
                OUT_OF_RESOURCES
                if isinstance(error, OutputError) or bool(getattr(error, "errno", 0))
                else CANNOT_UNDERSTAND
            )
        (failed if "FailureReason" in item else stored).append(item)
    answer = Dataset()
    if failed:
        answer.FailedSOPSequence = failed
    if stored:
        answer.ReferencedSOPSequence = stored
    return DicomJson(answer.to_json(), 409 if not stored else 202 if failed else 200)
