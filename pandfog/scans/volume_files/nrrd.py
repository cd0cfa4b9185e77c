"""The headers of NRRD files, 3D Slicer's segmentations included."""

import io
from typing import IO, Any

import nrrd
import numpy as np

from pandfog.scans.volume_files.layout import (
    HEADER_BYTES,
    Compression,
    Layout,
    no_orientation,
    not_one_volume,
    unsupported,
)

SIGNS_TO_RAS = {
    **dict.fromkeys(("right-anterior-superior", "ras"), (1, 1, 1)),
    **dict.fromkeys(("left-anterior-superior", "las"), (-1, 1, 1)),
    **dict.fromkeys(("left-posterior-superior", "lps"), (-1, -1, 1)),
}
MM_PER_UNIT = {"": 1, "mm": 1, "cm": 10, "m": 1000, "um": 0.001}
COMPRESSIONS: dict[str, Compression | None] = {
    "raw": None,
    "gzip": "gzip",
    "gz": "gzip",
    "bzip2": "bzip2",
    "bz2": "bzip2",
}


def read_layout(file: IO[bytes], name: str) -> Layout:
    """Read the header of a `.nrrd` or a `.nhdr`."""
    lines = io.BytesIO(file.read(HEADER_BYTES))
    try:
        # Given bytes, pynrrd would drop the letters beyond ASCII from the data file's name.
        header: dict[str, Any] = dict(nrrd.read_header(x.decode(errors="replace") for x in lines))
        # pynrrd would decompress without a limit, so it is given one voxel, to learn their type.
        one_voxel: dict[str, Any] = {
            key: header[key] for key in ("type", "endian") if key in header
        }
        one_voxel |= {"dimension": 1, "sizes": np.array([1]), "encoding": "raw"}
        dtype = nrrd.read_data(one_voxel, io.BytesIO(bytes(8))).dtype
    except nrrd.NRRDError as error:
        raise ValueError(str(error)) from error
    signs = SIGNS_TO_RAS.get(header.get("space", "").lower())
    if not signs or "space directions" not in header:
        raise no_orientation(name, "no patient space with its directions")
    *layers, columns, rows, planes = map(int, header["sizes"])
    directions = np.array(header["space directions"], np.float64)
    if len(layers) > 1 or not np.isnan(directions[: len(layers)]).all():
        raise not_one_volume(name, tuple(map(int, header["sizes"])))
    either = {key.replace(" ", ""): value for key, value in header.items()}
    data_file = either.get("datafile")
    if header["encoding"] not in COMPRESSIONS or either.get("lineskip"):
        raise unsupported(name, "its voxels as text, or after lines of text")
    if data_file and (data_file.startswith("LIST") or "%" in data_file):
        raise unsupported(name, "a file for each slice")
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = directions[-3:].T, header.get("space origin", 0)
    units = [MM_PER_UNIT[unit] for unit in header.get("space units", ["mm"] * 3)]
    affine[:3] *= np.multiply(signs, units)[:, None]
    return Layout(
        format="nrrd",
        shape=(columns, rows, planes),
        affine=affine,
        dtype=dtype,
        layers=layers[0] if layers else 1,
        data_file=data_file,
        start=0 if data_file else lines.tell(),
        compression=COMPRESSIONS[header["encoding"]],
        skip=either.get("byteskip", 0),
        fields=header,
    )
