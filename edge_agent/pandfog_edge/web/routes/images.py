"""The viewer's planes, and paper 2's service: one slice in, its four-class mask out."""

from time import perf_counter
from typing import Annotated

import numpy as np
from anyio import to_thread
from fastapi import APIRouter, Depends, HTTPException, Path, Request, Response
from PIL import Image

from pandfog.errors import UnsuitableScanError
from pandfog.image.segments import CONSOLIDATION, GROUND_GLASS
from pandfog.pipeline import segment
from pandfog.scans import read_scan
from pandfog_edge.web.auth.guard import Reader, Submitter, TheJob, Visit
from pandfog_edge.web.context import Context, Here
from pandfog_edge.web.uploads import BINARY, Base64, Upload, received
from pandfog_edge.web.viewer import Plane, Scan, View, Window, png

AXES = {"axial": 0, "coronal": 1, "sagittal": 2}
SLICE_BYTES = 40e6
BACKGROUND = 3
PALETTE = (*GROUND_GLASS.colour, *CONSOLIDATION.colour, *(90, 90, 90), *(0, 0, 0))

router = APIRouter(tags=["images"])


class Png(Response):
    media_type = "image/png"


def _scan(here: Here, visit: Reader, job: TheJob) -> Scan:
    if job.state != "done":
        raise HTTPException(409, "The job has no result to show.")
    visit.saw("viewed images", job.id)
    return here.viewer.scan(job.id)


TheScan = Annotated[Scan, Depends(_scan)]


def _index(scan: TheScan, plane: Plane, index: Annotated[int, Path(ge=0)]) -> int:
    if index >= (count := scan.shape[AXES[plane]]):
        raise HTTPException(404, f"The scan has {count} {plane} slices.")
    return index


Index = Annotated[int, Depends(_index)]


@router.get("/jobs/{job}/view")
def view(scan: TheScan) -> View:
    """The scan's size, and its involvement from the feet to the head."""
    return scan.view


@router.get("/jobs/{job}/view/{plane}/{index}/image", response_class=Png)
def image(scan: TheScan, plane: Plane, checked: Index, window: Window = "lung") -> Png:
    return Png(scan.image(plane, checked, window))


@router.get("/jobs/{job}/view/{plane}/{index}/overlay", response_class=Png)
def overlay(scan: TheScan, plane: Plane, checked: Index) -> Png:
    return Png(scan.overlay(plane, checked))


@router.post(
    "/slices",
    response_class=Png,
    openapi_extra={
        "requestBody": {
            "required": True,
            "content": {"application/octet-stream": {"schema": BINARY}},
        }
    },
)
async def label_slice(
    request: Request, here: Here, visit: Submitter, base64: Base64 = False
) -> Png:
    """One DICOM or NIfTI slice in, and its mask out. Nothing is stored.

    On the slice's own rows and columns: 0 ground glass, 1 consolidation, 2 other lung, 3 background.
    """
    async with received(request, here, SLICE_BYTES, base64=base64) as upload:
        began = perf_counter()
        mask = await to_thread.run_sync(_label, here, visit, upload, limiter=here.labelling)
    return Png(mask, headers={"Server-Timing": f"label;dur={1000 * (perf_counter() - began):.1f}"})


def _label(here: Context, visit: Visit, upload: Upload) -> bytes:
    visit.saw("sent a slice")
    with upload.named_in_errors(path := upload.as_scan()):
        volume = read_scan(path)
        if (volume.geometry.shape[0], volume.geometry.axial_shape[0]) != (1, 1):
            raise UnsuitableScanError("This is not one axial slice", "Send a scan to /jobs.")
        result = segment(volume, model=here.gateway.models.current)
    lungs, lesions = result.lungs.T[0], result.lesions.T[0]
    regions = [lesions == GROUND_GLASS.value, lesions == CONSOLIDATION.value, lungs > 0]
    classes = np.select(regions, list(range(BACKGROUND)), BACKGROUND)
    (mask := Image.fromarray(classes.astype(np.uint8))).putpalette(PALETTE)
    return png(mask)
