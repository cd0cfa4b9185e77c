"""The headers of MetaImage files, which are lines of `Key = value`.

The one small library for this format can't read a header without following it to its data file and
unpacking that, however large.
"""

import io
from typing import IO

import numpy as np
from numpy.typing import NDArray

from pandfog.image.volume import LPS_TO_RAS
from pandfog.scans.volume_files.layout import (
    HEADER_BYTES,
    Layout,
    no_orientation,
    not_one_volume,
    unsupported,
)

TYPES = {"CHAR": "i1", "SHORT": "i2", "INT": "i4", "LONG": "i4", "LONG_LONG": "i8"}
TYPES |= {f"U{name}": code.replace("i", "u") for name, code in TYPES.items()}
TYPES |= {"FLOAT": "f4", "DOUBLE": "f8"}


def read_layout(file: IO[bytes], name: str) -> Layout:
    """Read the header of a `.mha` or a `.mhd`."""
    lines, header = io.BytesIO(file.read(HEADER_BYTES)), {}
    for line in lines:
        key, _, value = (part.strip() for part in line.decode(errors="replace").partition("="))
        header[key] = value
        if key == "ElementDataFile":
            break

    def numbers(*synonyms: str) -> NDArray[np.float64]:
        return np.array(next((header[k] for k in synonyms if k in header), "").split(), np.float64)

    def is_set(*synonyms: str) -> bool:
        return any(header.get(key, "").lower() in ("true", "1") for key in synonyms)

    data_file, shape = header["ElementDataFile"], tuple(map(int, header["DimSize"].split()))
    if len(shape) != 3 or header.get("ElementNumberOfChannels", "1") != "1":
        raise not_one_volume(name, shape)
    if data_file.startswith("LIST") or "%" in data_file:
        raise unsupported(name, "a file for each slice")
    if "BinaryData" in header and not is_set("BinaryData"):
        raise unsupported(name, "its voxels as text")
    directions = numbers("TransformMatrix", "Orientation", "Rotation")
    spacing_mm = numbers("ElementSpacing", "ElementSize")
    if not (directions.size and spacing_mm.size):
        raise no_orientation(name, "no TransformMatrix with an ElementSpacing")
    affine, origin_mm = np.eye(4), numbers("Offset", "Position", "Origin")
    affine[:3, :3] = directions.reshape(3, 3).T * spacing_mm
    affine[:3, 3] = origin_mm if origin_mm.size else 0
    order = ">" if is_set("BinaryDataByteOrderMSB", "ElementByteOrderMSB") else "<"
    is_local = data_file.upper() == "LOCAL"
    (slope,) = numbers("ElementToIntensityFunctionSlope").tolist() or [1]
    (intercept,) = numbers("ElementToIntensityFunctionOffset").tolist() or [0]
    return Layout(
        format="metaimage",
        shape=shape,
        affine=LPS_TO_RAS @ affine,
        dtype=np.dtype(order + TYPES[header["ElementType"].removeprefix("MET_")]),
        data_file=None if is_local else data_file,
        start=lines.tell() if is_local else 0,
        compression="zlib" if is_set("CompressedData") else None,
        skip=0 if is_local else int(header.get("HeaderSize", 0)),
        scaling=(slope, intercept),
    )
