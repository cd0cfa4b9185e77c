"""Reading NIfTI files."""

import zlib
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any
from weakref import finalize

import nibabel as nib
import numpy as np
from isal import igzip, isal_zlib
from nibabel.arrayproxy import ArrayProxy
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError
from numpy.typing import NDArray

from pandfog.errors import DamagedScanError, UnsuitableScanError, one_line
from pandfog.image.source import Identity, Source
from pandfog.image.volume import Geometry, Volume
from pandfog.scans.members import SPOOL_BYTES

SUFFIXES = (".nii", ".nii.gz")
MM_PER_UNIT = {1: 1000.0, 3: 0.001}
DAMAGE: tuple[Any, ...] = (
    ImageFileError,
    HeaderDataError,
    OSError,
    EOFError,
    ValueError,
    zlib.error,
    isal_zlib.error,
)
PLACEMENT_FIELDS = (
    *("dim", "pixdim", "xyzt_units", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def read_nifti(path: Path) -> Volume:
    """Open a NIfTI-1 or NIfTI-2 file. Its planes are scaled as they are asked for."""
    try:
        image = nib.load(path)
        if not isinstance(image, nib.Nifti1Image):
            raise ImageFileError("it holds no image")
        geometry = _geometry(image, path)
        planes = _Planes(image, geometry, path)
    except DAMAGE as error:
        if getattr(error, "errno", None):
            raise
        raise DamagedScanError(
            f"{path} is cut short, damaged or not NIfTI ({error})", "Copy or export the file again."
        ) from error
    placement = type(image.header)()
    for field in PLACEMENT_FIELDS:
        placement[field] = image.header[field]
    source = Source(
        format="nifti",
        identity=Identity(name=one_line(path.name)),
        nifti_header=placement.binaryblock.hex(),
    )
    return Volume(planes, geometry, source)


def _geometry(image: nib.Nifti1Image, path: Path) -> Geometry:
    """The image's geometry. Refuses an image that is not one volume with a known orientation."""
    header = image.header
    columns, rows, planes, *others = (*image.shape, 1, 1)
    if np.prod(others) != 1 or header.get_data_dtype().kind not in "iuf":
        raise UnsuitableScanError(
            f"{path} holds several volumes or colour (shape {image.shape})",
            "Save one CT volume per file.",
        )
    if not (header["sform_code"] or header["qform_code"]):
        raise UnsuitableScanError(
            f"{path} does not say how the patient lies (no sform or qform), "
            "so left and right are unknown",
            "Convert the DICOM series again, with dcm2niix for example, or give the series itself.",
        )
    return Geometry.checked((planes, rows, columns), affine_mm(image))


def affine_mm(image: nib.Nifti1Image) -> NDArray[np.float64]:
    """The image's affine in millimetres, whichever unit its header states."""
    affine = np.array(image.affine, np.float64)
    affine[:3] *= MM_PER_UNIT.get(int(image.header["xyzt_units"]) % 8, 1.0)
    return affine


class _Planes:
    """The planes of a NIfTI file, read and scaled when they are asked for."""

    def __init__(self, image: nib.Nifti1Image, geometry: Geometry, path: Path) -> None:
        stored = image.dataobj
        assert isinstance(stored, ArrayProxy)
        size = stored.offset + int(np.prod(geometry.shape)) * stored.dtype.itemsize
        file = _inflate(path, size) if path.suffix.lower() == ".gz" else path.open("rb")
        finalize(self, file.close)
        if file.seek(0, 2) < size:
            raise EOFError(f"its header promises {size:,} bytes")
        spec = (geometry.shape[::-1], stored.dtype, stored.offset, stored.slope, stored.inter)
        self._proxy = ArrayProxy(file, spec, mmap=False)

    def __getitem__(self, index: int) -> NDArray[np.generic]:
        return np.asarray(self._proxy[:, :, index]).T


def _inflate(path: Path, size: int) -> IO[bytes]:
    """Decompress a file once, for random access. A large one spills to an unnamed temporary file.

    Reading to the end checks the CRC.
    """
    spool = SpooledTemporaryFile(SPOOL_BYTES)  # noqa: SIM115 - lives as long as the planes
    try:
        with igzip.open(path) as zipped:
            while spool.tell() <= size and (chunk := zipped.read(2**22)):
                spool.write(chunk)
    except BaseException:
        spool.close()
        raise
    return spool
