"""Writing masks as NIfTI."""

from pathlib import Path

import nibabel as nib
import numpy as np
from isal import igzip

from pandfog.image.lobes import FIVE_LOBES
from pandfog.image.segmentation import Segmentation
from pandfog.image.segments import LOBES
from pandfog.image.volume import Volume


def write_mask(path: Path, segmentation: Segmentation, name: str, volume: Volume) -> None:
    """Write one mask, with exactly the scan's shape and affine."""
    header, values = _placed_header(volume), segmentation.values[name]
    header.set_data_dtype(np.uint8)
    header.set_slope_inter(1, 0)
    header.set_intent("label")
    rows = FIVE_LOBES if name == LOBES else [s for s in segmentation.segments if s.mask == name]
    header["cal_max"] = max(row.value for row in rows)
    with (
        path.open("wb") as file,
        igzip.IGzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as zipped,
    ):
        header.write_to(zipped)
        for plane in segmentation.planes(values):
            zipped.write(plane.data)


def _placed_header(volume: Volume) -> nib.Nifti1Header:
    """A header with the scan's geometry, copied from the input's own if that was NIfTI."""
    if block := bytes.fromhex(volume.source.nifti_header):
        return (
            nib.Nifti2Header(block)
            if len(block) == nib.Nifti2Header.sizeof_hdr
            else nib.Nifti1Header(block)
        )
    header, affine = nib.Nifti1Header(), np.array(volume.geometry.affine)
    header.set_data_shape(volume.geometry.shape[::-1])
    header.set_xyzt_units("mm")
    header.set_sform(affine, "scanner")
    header.set_qform(affine, "scanner")
    return header
