"""What the header of a volume file says: where its voxels lie in the file, and in the patient."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pandfog.errors import UnsuitableScanError

AT_THE_END = -1
HEADER_BYTES = 2**20
"""The longest text header that is read."""

Compression = Literal["gzip", "zlib", "bzip2"]


@dataclass(frozen=True)
class Layout:
    """A volume file's header, in the same terms for every format.

    Attributes:
        format: the name of the format.
        shape: columns, rows and planes, of which the first varies fastest.
        affine: takes a voxel's indices to RAS millimetres.
        dtype: the type and byte order of a voxel.
        layers: how many values each voxel has.
        data_file: the file that holds the voxels, if the header's own does not.
        start: where the voxels, or their compressed stream, begin in that file.
        compression: how they are compressed, if at all.
        skip: the bytes to pass over after decompression, or `AT_THE_END`.
        scaling: the slope and the intercept that turn stored values into real ones.
        nifti_header: for NIfTI, what `Source.nifti_header` keeps.
        fields: the header's own keys and values, where they are text.
    """

    format: Literal["nifti", "nrrd", "metaimage"]
    shape: tuple[int, ...]
    affine: NDArray[np.float64]
    dtype: np.dtype[Any]
    layers: int = 1
    data_file: str | None = None
    start: int = 0
    compression: Compression | None = None
    skip: int = 0
    scaling: tuple[float, float] = (1, 0)
    nifti_header: str = ""
    fields: Mapping[str, Any] = field(default_factory=dict)


def no_orientation(name: str, lacking: str) -> UnsuitableScanError:
    return UnsuitableScanError(
        f"{name} does not say how the patient lies ({lacking}), so left and right are unknown",
        "Convert the DICOM series again, with dcm2niix for example, or give the series itself.",
    )


def not_one_volume(name: str, shape: object) -> UnsuitableScanError:
    return UnsuitableScanError(
        f"{name} holds several volumes or colour (shape {shape})", "Save one CT volume per file."
    )


def unsupported(name: str, what: str) -> UnsuitableScanError:
    return UnsuitableScanError(
        f"{name} has {what}, which is not read", "Save it again from 3D Slicer or ITK, as one file."
    )
