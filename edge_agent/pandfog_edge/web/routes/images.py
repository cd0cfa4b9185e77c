"""The viewer's images, and the service that returns a four-class mask for a single slice.

The single-slice service is from Singh et al. 2021, doi:10.1002/spe.3011.
"""

from time import perf_counter
from typing import Annotated

import numpy as np
from anyio import to_thread
from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request, Response
from PIL import Image

from pandfog.analysis.severity import require_chest
from pandfog.editing.packed_masks import PackedMasks
from pandfog.errors import UnsuitableScanError
from pandfog.image.arrays import Hounsfield
from pandfog.image.segments import CONSOLIDATION, GROUND_GLASS, LESIONS, LUNGS
from pandfog.pipeline import prepare
from pandfog.scans import read_scan
from pandfog_edge.jobs.versions import ResultVersion
from pandfog_edge.web.auth.guard import Access, JobDep, Reader, Submitter, VersionDep
from pandfog_edge.web.context import Context, ContextDep
from pandfog_edge.web.uploads import BINARY, Base64, Upload, received
from pandfog_edge.web.viewer import (
    AXES,
    Plane,
    View,
    Viewable,
    Window,
    overlay_of,
    png,
    view_of,
    windowed,
)

SLICE_BYTES = 40e6
BACKGROUND = 3
PALETTE = (*GROUND_GLASS.colour, *CONSOLIDATION.colour, *(90, 90, 90), *(0, 0, 0))

router = APIRouter(tags=["images"])


class Png(Response):
    media_type = "image/png"


class Pixels(Response):
    media_type = "application/octet-stream"


def _result(context: ContextDep, access: Reader, job: JobDep, version: VersionDep) -> ResultVersion:
    """Open the job's result for viewing, and record that in the audit log."""
    if job.state != "done":
        raise HTTPException(409, "The job has no result to show.")
    access.record_throttled("viewed images", job.id)
    return context.reading_room.version(job, version)


ResultDep = Annotated[ResultVersion, Depends(_result)]


def _masks(
    context: ContextDep,
    access: Reader,
    result: ResultDep,
    draft: Annotated[bool, Query(description="Show the caller's unsaved edits")] = False,
) -> PackedMasks:
    if not draft:
        return result.masks
    with context.reading_room.draft(result.job.id, access.caller.name) as own:
        return own.masks


Masks = Annotated[PackedMasks, Depends(_masks)]


SliceNumber = Annotated[int, Path(ge=0)]


def require_slice(result: Viewable, plane: Plane, index: int) -> int:
    """Return the slice index, or raise a 404 error if it is out of range."""
    count = result.volume.geometry.axial_shape[AXES[plane]]
    if index >= count:
        raise HTTPException(404, f"The scan has {count} {plane} slices.")
    return index


def _index(result: ResultDep, plane: Plane, index: SliceNumber) -> int:
    return require_slice(result, plane, index)


Index = Annotated[int, Depends(_index)]


def hu_response(hu: Hounsfield) -> Pixels:
    return Pixels(hu.astype("<i2").tobytes(), headers={"X-Columns": str(hu.shape[1])})


@router.get("/jobs/{job}/view")
def view(result: ResultDep, masks: Masks) -> View:
    """Get the scan's size, and its involvement from the feet to the head."""
    return view_of(result, masks)


@router.get("/jobs/{job}/view/{plane}/{index}/image", response_class=Png)
def image(
    context: ContextDep, result: ResultDep, plane: Plane, checked: Index, window: Window = "lung"
) -> Png:
    """Get one slice of the scan as a PNG."""
    return Png(windowed(context.reslicer.plane(result, plane, checked), window))


@router.get("/jobs/{job}/view/{plane}/{index}/hu", response_class=Pixels)
def hounsfield(context: ContextDep, result: ResultDep, plane: Plane, checked: Index) -> Pixels:
    """Get one slice in HU, as little-endian 16-bit integers. `X-Columns` is the length of a row."""
    return hu_response(context.reslicer.plane(result, plane, checked))


@router.get("/jobs/{job}/view/{plane}/{index}/overlay", response_class=Png)
def overlay(
    result: ResultDep,
    masks: Masks,
    plane: Plane,
    checked: Index,
    full: Annotated[bool, Query(description="Every voxel, even if `image` is thinned")] = False,
) -> Png:
    """Get the segments of one slice as a transparent PNG."""
    return Png(overlay_of(result, masks, plane, checked, full=full))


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
    request: Request, context: ContextDep, access: Submitter, base64: Base64 = False
) -> Png:
    """Segment one DICOM or NIfTI slice, and return its mask. Nothing is stored.

    The mask has the slice's own rows and columns. Its values are 0 for ground glass, 1 for
    consolidation, 2 for other lung and 3 for background.
    """
    async with received(request, context, SLICE_BYTES, base64=base64) as upload:
        began = perf_counter()
        mask = await to_thread.run_sync(_label, context, access, upload, limiter=context.labelling)
    return Png(mask, headers={"Server-Timing": f"label;dur={1000 * (perf_counter() - began):.1f}"})


def _label(context: Context, access: Access, upload: Upload) -> bytes:
    """Segment the uploaded slice, and return its mask as a palette PNG."""
    access.record_throttled("sent a slice")
    path = upload.as_scan()
    with upload.named_in_errors(path):
        volume = read_scan(path)
        if (volume.geometry.shape[0], volume.geometry.axial_shape[0]) != (1, 1):
            raise UnsuitableScanError("This is not one axial slice", "Send a scan to /jobs.")
        bundle = context.gateway.models.current
        prepared = prepare(volume, bundle)
        outlined = prepared.outline().segmentation
        require_chest(
            outlined, prepared.images, bundle.manifest.preprocessing, volume.source.choice
        )
    lungs, lesions = (outlined.mask(name).T[0] for name in (LUNGS, LESIONS))
    regions = [lesions == GROUND_GLASS.value, lesions == CONSOLIDATION.value, lungs > 0]
    classes = np.select(regions, list(range(BACKGROUND)), BACKGROUND)
    mask = Image.fromarray(classes.astype(np.uint8))
    mask.putpalette(PALETTE)
    return png(mask)
