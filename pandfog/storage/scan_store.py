"""A scan as chunked zarr: the whole volume in Hounsfield units, and its slabs.

Nothing in the store names a patient.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cached_property, lru_cache
from itertools import batched
from pathlib import Path
from threading import Lock
from typing import Any, Literal, Self

import numpy as np
import zarr
from isal import isal_zlib
from numpy.typing import NDArray
from pydantic import BaseModel

from pandfog.errors import StoreError
from pandfog.image.arrays import Hounsfield, Slices
from pandfog.image.grid import Grid
from pandfog.image.source import Source
from pandfog.image.volume import Geometry, Volume
from pandfog.inference.anatomy import Anatomy, Pose, find_anatomy
from pandfog.inference.bundle import Bundle
from pandfog.inference.grid_fitting import GriddedScan
from pandfog.inference.labelling import slabs_of
from pandfog.inference.slab import slab_ranges
from pandfog.storage import slab_store
from pandfog.storage.chunks import FIX, create_array, decode_chunk
from pandfog.storage.slab_store import METADATA_KEY, chunk_key, input_hash

VOLUME, GRIDDED, ANATOMY = "volume", "gridded", "anatomy"
AXES = ("z", "y", "x")
CHUNK_PLANES, CHUNK_GRID_SLICES = 8, 64


class Contents(BaseModel, frozen=True):
    """The group's attributes. They are written last, so a store that has them is whole."""

    format: Literal["pandfog-scan"] = "pandfog-scan"
    format_version: Literal[1, 2] = 2
    """Version 1 holds no anatomy."""
    geometry: Geometry
    grid: Grid
    slab_sha256: tuple[str, ...]
    slab_bytes: int
    has_anatomy: bool = False
    has_gridded: bool = False
    """Whether the scan on the grid has an array of its own. If not, its slabs hold all of it."""
    voxels_crc: int | None = None
    """Of the volume in HU, so it is the same for every model. Version 1 has none."""

    @property
    def slabs(self) -> int:
        return len(self.slab_sha256)


class ScanStore:
    """The folder in which one scan is stored."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def write(cls, folder: Path, volume: Volume, bundle: Bundle) -> Self:
        """Store a volume, its anatomy and its slabs, decoding each plane once.

        Nothing is flushed. Damage from a power cut is detected on reading, and the gateway keeps
        the scan as it arrived.
        """
        store = cls(folder)
        recorder = _Recorder(volume, folder / VOLUME)
        manifest, recorded = bundle.manifest, Volume(recorder, volume.geometry)
        gridded = GriddedScan.fit(recorded, manifest.preprocessing)
        _write_gridded(folder / GRIDDED, gridded)
        grid = gridded.grid
        images = _StoredPlanes[np.uint8](store._read, GRIDDED, grid.shape[0], CHUNK_GRID_SLICES)
        anatomy = find_anatomy(images, grid, bundle)
        slabs = slabs_of(images, grid, anatomy if manifest.needs_guide else None)
        slab_store.write_slabs(folder, (slab.blanked(manifest.box) for slab in slabs), len(images))
        if anatomy:
            shape = anatomy.maps.shape
            pose = anatomy.pose.model_dump() if anatomy.pose else None
            array = create_array(folder / ANATOMY, shape, shape, "uint8", "zstd", pose=pose)
            array[...] = anatomy.maps
        metadata = store._read(METADATA_KEY)
        keys = [chunk_key(index) for index in range(len(slab_ranges(grid.shape[0])))]
        contents = Contents(
            geometry=volume.geometry,
            grid=grid,
            slab_sha256=tuple(input_hash(metadata, store._read(key)) for key in keys),
            slab_bytes=max((folder / key).stat().st_size for key in keys),
            has_anatomy=bool(anatomy),
            has_gridded=True,
            voxels_crc=isal_zlib.crc32(recorder.chunk_crcs.tobytes()),
        )
        attributes = contents.model_dump(mode="json") | {"ome": _ome_metadata(volume.geometry)}
        zarr.open_group(folder, mode="a").update_attributes(attributes)
        return store

    @cached_property
    def contents(self) -> Contents:
        """What the store holds. Raises `StoreError` if it is missing or incomplete."""
        try:
            return Contents.model_validate(
                dict(zarr.open_group(self.folder, mode="r", zarr_format=3).attrs)
            )
        except (ValueError, TypeError, KeyError, OSError) as error:
            raise StoreError(
                "The stored scan is missing, damaged or from a later release", FIX
            ) from error

    def has_every_chunk(self) -> bool:
        """Whether no file of the store is missing or empty. They are not read."""
        try:
            contents = self.contents
            keys = (
                *(METADATA_KEY, *map(chunk_key, range(contents.slabs))),
                *_keys(VOLUME, contents.geometry.shape[0], CHUNK_PLANES),
                *(_keys(GRIDDED, contents.grid.shape[0], CHUNK_GRID_SLICES) * contents.has_gridded),
                *([f"{ANATOMY}/zarr.json", f"{ANATOMY}/c.0.0.0.0"] * contents.has_anatomy),
            )
            return all((self.folder / key).stat().st_size for key in keys)
        except StoreError, OSError:
            return False

    def volume(self, source: Source | None = None) -> Volume:
        """Open the stored volume. The store has no identity, so the caller gives the `source`."""
        geometry = self.contents.geometry
        planes = _StoredPlanes[np.int16](self._read, VOLUME, geometry.shape[0], CHUNK_PLANES)
        return Volume(planes, geometry, source or Source())

    def anatomy(self) -> Anatomy | None:
        """What the anatomy network found when the scan was stored, if it ran."""
        if not self.contents.has_anatomy:
            return None
        files = self._read(f"{ANATOMY}/zarr.json"), self._read(f"{ANATOMY}/c.0.0.0.0")
        maps, attributes = decode_chunk(*files, 0)
        return Anatomy(maps, Pose(**attributes["pose"]) if attributes["pose"] else None)

    def slab_files(self, index: int) -> tuple[bytes, bytes]:
        """Read the array's metadata and one slab's chunk, and check them against their hash."""
        metadata, chunk = self._read(METADATA_KEY), self._read(chunk_key(index))
        if input_hash(metadata, chunk) != self.contents.slab_sha256[index]:
            raise StoreError(f"Slab {index} of the stored scan is damaged", FIX)
        return metadata, chunk

    def images(self) -> Slices:
        """The scan on the network's grid."""
        if self.contents.has_gridded:
            slices = self.contents.grid.shape[0]
            return _StoredPlanes[np.uint8](self._read, GRIDDED, slices, CHUNK_GRID_SLICES)
        slabs = (slab_store.read_slab(*self.slab_files(n), n) for n in range(self.contents.slabs))
        return [plane for slab in slabs for plane in slab.slices[slab.context :][: len(slab)]]

    def _read(self, key: str) -> bytes:
        try:
            return (self.folder / key).read_bytes()
        except OSError as error:
            raise StoreError(f"The stored scan's {key} is missing or unreadable", FIX) from error


def _keys(array: str, slices: int, in_chunk: int) -> list[str]:
    """The keys of a 3D array: its metadata, then its chunks."""
    chunks = (f"{array}/c.{number}.0.0" for number in range(-(-slices // in_chunk)))
    return [f"{array}/zarr.json", *chunks]


def _write_gridded(path: Path, gridded: GriddedScan) -> None:
    slices, *plane = shape = gridded.grid.shape
    chunks = min(CHUNK_GRID_SLICES, slices), *plane
    array = create_array(path, shape, chunks, "uint8", "lz4", AXES)
    with closing(gridded.each_image()) as images:
        for number, chunk in enumerate(batched(images, CHUNK_GRID_SLICES, strict=False)):
            array.blocks[number] = np.stack(chunk)


def _ome_metadata(geometry: Geometry) -> dict[str, Any]:
    """Describe the volume as OME-NGFF 0.5, so that viewers open it to scale."""
    scale = {"type": "scale", "scale": list(geometry.spacing_mm)}
    image = {
        "axes": [{"name": name, "type": "space", "unit": "millimeter"} for name in AXES],
        "datasets": [{"path": VOLUME, "coordinateTransformations": [scale]}],
    }
    return {"version": "0.5", "multiscales": [image]}


class _Recorder:
    """Passes planes through, and writes each chunk once all its planes have gone by."""

    def __init__(self, volume: Volume, path: Path) -> None:
        shape = volume.geometry.shape
        self._array = create_array(
            path, shape, (CHUNK_PLANES, *shape[1:]), "int16", "lz4", AXES, unit="HU"
        )
        self._volume, self._lock = volume, Lock()
        self._held: dict[int, dict[int, Hounsfield]] = {}
        self.chunk_crcs = np.zeros(self._array.nchunks, "<u4")

    def __getitem__(self, index: int) -> Hounsfield:
        plane, start = self._volume.plane(index), index - index % CHUNK_PLANES
        span = range(start, min(start + CHUNK_PLANES, self._array.shape[0]))
        with self._lock:
            held = self._held.setdefault(start, {})
            held[index] = plane
            complete = len(held) == len(span)
            if complete:
                del self._held[start]
        if complete:
            self._array[span.start : span.stop] = chunk = np.stack([held[i] for i in span])
            self.chunk_crcs[index // CHUNK_PLANES] = isal_zlib.crc32(chunk.data)
        return plane


class _StoredPlanes[T: np.generic]:
    """The planes of a stored array, of which the last few chunks are kept decoded."""

    def __init__(self, read: Callable[[str], bytes], array: str, count: int, in_chunk: int) -> None:
        metadata, *keys = _keys(array, count, in_chunk)

        @lru_cache(maxsize=3)
        def chunk(number: int) -> NDArray[T]:
            return decode_chunk(read(metadata), read(keys[number]), number)[0]

        self._chunk, self._count, self._in_chunk, self._lock = chunk, count, in_chunk, Lock()

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[NDArray[T]]:
        return map(self.__getitem__, range(self._count))

    def __getitem__(self, index: int) -> NDArray[T]:
        number, place = divmod(range(self._count)[index], self._in_chunk)
        with self._lock:  # or threads that read neighbouring planes would each decode their chunk
            return np.asarray(self._chunk(number)[place])
