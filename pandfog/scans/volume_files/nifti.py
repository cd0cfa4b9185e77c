"""The headers of NIfTI files, and of the Analyze-style pairs that have an orientation."""

from typing import IO, Any

import nibabel as nib
import numpy as np
from isal import igzip
from numpy.typing import NDArray

from pandfog.scans.volume_files.layout import Layout, no_orientation, not_one_volume

MM_PER_UNIT = {1: 1000.0, 3: 0.001}
PLACEMENT_FIELDS = (
    *("dim", "pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


def read_layout(file: IO[bytes], name: str) -> Layout:
    """Read a NIfTI-1 or NIfTI-2 header, from a `.nii` or a `.hdr` that may be gzipped."""
    is_zipped = name.lower().endswith(".gz")
    block = (igzip.open(file) if is_zipped else file).read(nib.Nifti2Header.sizeof_hdr)
    kinds: list[Any] = [
        k for k in (nib.Nifti1Header, nib.Nifti2Header) if k.may_contain_header(block)
    ]
    if not kinds:
        if nib.AnalyzeHeader.may_contain_header(block):
            raise no_orientation(name, "it is Analyze 7.5")
        raise ValueError("it has no NIfTI header")
    header = kinds[0](block[: kinds[0].sizeof_hdr])
    shape: tuple[int, ...] = header.get_data_shape()
    columns, rows, planes, *others = (*shape, 1, 1)
    if np.prod(others) != 1 or header.get_data_dtype().kind not in "iuf":
        raise not_one_volume(name, shape)
    if not (header["sform_code"] or header["qform_code"]):
        raise no_orientation(name, "no sform or qform")
    placement = kinds[0]()
    for field in PLACEMENT_FIELDS:
        placement[field] = header[field]
    stem, _, suffix = name.rpartition("/")[2][: -3 if is_zipped else None].rpartition(".")
    image_suffix = ("IMG" if suffix.isupper() else "img") + ".gz" * is_zipped
    slope, intercept = header.get_slope_inter()
    return Layout(
        format="nifti",
        shape=(columns, rows, planes),
        affine=affine_mm(header),
        dtype=header.get_data_dtype(),
        data_file=f"{stem}.{image_suffix}" if suffix.lower() == "hdr" else None,
        compression="gzip" if is_zipped else None,
        skip=header.get_data_offset(),
        scaling=(slope or 1, intercept or 0),
        nifti_header=placement.binaryblock.hex(),
    )


def affine_mm(header: nib.Nifti1Header) -> NDArray[np.float64]:
    """A header's affine in millimetres, whichever unit it states."""
    affine = np.array(header.get_best_affine(), np.float64)
    affine[:3] *= MM_PER_UNIT.get(int(header["xyzt_units"]) % 8, 1.0)
    return affine
