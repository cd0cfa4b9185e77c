"""Renders a result's scan and masks in three planes, in radiological orientation."""

import io
from functools import cached_property, lru_cache
from math import ceil, prod
from threading import Lock
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel

from pandfog.errors import ScanError, StoreError
from pandfog.image.segments import LESIONS, LUNGS, SIDES, mask_names
from pandfog.image.volume import Volume
from pandfog.results.folder import mask_file
from pandfog.results.pictures import outline
from pandfog.results.report import read_report
from pandfog.scans.volumes import read_volume_file
from pandfog.storage.scan_store import ScanStore
from pandfog_edge.jobs.data_folder import DataFolder

Plane = Literal["axial", "coronal", "sagittal"]
Window = Literal["lung", "mediastinum", "bone"]
WINDOWS_HU: dict[Window, tuple[int, int]] = {
    "lung": (-1350, 150),
    "mediastinum": (-160, 240),
    "bone": (-450, 1050),
}
HELD_VOXELS = 40_000_000
"""Coronal and sagittal planes come from a copy in memory, subsampled to about this size."""
PROFILE_POINTS = 400
FILL_ALPHA = 110


class Level(BaseModel):
    """The involvement of the lungs in one axial slice."""

    slice: int
    right_percent: float | None
    left_percent: float | None
    opacity_cm2: float


class View(BaseModel):
    """The geometry, involvement profile and legend that the viewer needs for one scan."""

    shape: tuple[int, ...]
    """The number of axial, coronal and sagittal slices.

    They are counted from the feet, from the front and from the patient's right, respectively.
    """
    spacing_mm: tuple[float, ...]
    body: tuple[tuple[int, int], ...]
    """Along each axis, the first slice of the body and the one past its last."""
    profile: list[Level]
    legend: dict[str, tuple[int, int, int]]


class Scan:
    """The volume and masks of a finished job, opened for viewing."""

    def __init__(self, data: DataFolder, job_id: str) -> None:
        store = ScanStore(data.job(job_id) / "scan.zarr")
        self._volume, self._box = store.volume(), store.contents.grid.box
        folder = data.result(job_id)
        report = read_report(folder)
        self._segments, self._sides_known = report.table(), report.lungs.right.volume_ml is not None
        try:
            self._masks = {
                name: read_volume_file(folder / mask_file(name))
                for name in mask_names(self._segments)
            }
        except ScanError as error:
            raise StoreError("The result's masks are damaged", "Redo the job.") from error
        self.shape, self._lock = self._volume.geometry.axial_shape, Lock()

    @cached_property
    def view(self) -> View:
        """The scan's geometry, and its involvement at up to `PROFILE_POINTS` levels."""
        spacing_mm = self._volume.geometry.axial_spacing_mm
        step = ceil(self.shape[0] / PROFILE_POINTS)
        profile = []
        for z in range(0, self.shape[0], step):
            lungs, opaque = self._masks[LUNGS].axial(z), self._masks[LESIONS].axial(z) > 0
            sides = [lungs == side.value for side in SIDES]
            counts = [(np.count_nonzero(opaque & side), np.count_nonzero(side)) for side in sides]
            right, left = (
                round(100 * part / whole, 1) if whole and self._sides_known else None
                for part, whole in counts
            )
            area_cm2 = round(np.count_nonzero(opaque) * prod(spacing_mm[1:]) / 100, 2)
            profile.append(
                Level(slice=z, right_percent=right, left_percent=left, opacity_cm2=area_cm2)
            )
        left_edge, top, right_edge, bottom = self._box
        body = (0, self.shape[0]), (top, bottom), (left_edge, right_edge)
        legend = {segment.name: segment.colour for segment in self._segments}
        return View(
            shape=self.shape, spacing_mm=spacing_mm, body=body, profile=profile, legend=legend
        )

    def image(self, plane: Plane, index: int, window: Window) -> bytes:
        """Return one windowed slice of the scan as a PNG."""
        hu = self._volume.axial(index) if plane == "axial" else self._reslice(plane, index, None)
        low, high = WINDOWS_HU[window]
        grey = (hu.clip(low, high).astype(np.float32) - low) * (255 / (high - low))
        return png(Image.fromarray(grey.astype(np.uint8)))

    def overlay(self, plane: Plane, index: int) -> bytes:
        """Return a transparent PNG with the lungs outlined and every other segment also filled."""
        masks = {
            name: mask.axial(index) if plane == "axial" else self._reslice(plane, index, name)
            for name, mask in self._masks.items()
        }
        drawn = np.zeros((*masks[LUNGS].shape, 4), np.uint8)
        for segment in self._segments:
            region = masks[segment.mask] == segment.value
            if segment.mask != LUNGS:
                drawn[region] = (*segment.colour, FILL_ALPHA)
            drawn[outline(region)] = (*segment.colour, 255)
        return png(Image.fromarray(drawn))

    def _reslice(self, plane: Plane, index: int, mask: str | None) -> NDArray[np.integer]:
        """Return a coronal or sagittal plane of a mask or the scan, with the head at the top."""
        with self._lock:
            steps, volumes = self._subsampled
        axis = 1 if plane == "coronal" else 2
        return np.asarray(volumes[mask].take(index // steps[axis], axis)[::-1])

    @cached_property
    def _subsampled(self) -> tuple[list[int], dict[str | None, NDArray[np.integer]]]:
        """The subsampling step along each axis, and the subsampled scan and masks."""
        steps, spacing_mm = [1, 1, 1], self._volume.geometry.axial_spacing_mm
        while prod(self.shape) > HELD_VOXELS * prod(steps):
            steps[int(np.argmin(np.multiply(steps, spacing_mm)))] += 1
        chosen, thin = range(0, self.shape[0], steps[0]), np.s_[:: steps[1], :: steps[2]]

        def subsample(volume: Volume, dtype: type[np.integer]) -> NDArray[np.integer]:
            return np.stack([volume.axial(z)[thin].astype(dtype) for z in chosen])

        masks = {name: subsample(mask, np.uint8) for name, mask in self._masks.items()}
        return steps, masks | {None: subsample(self._volume, np.int16)}


class Viewer:
    """Keeps the most recently viewed scans open."""

    def __init__(self, data: DataFolder) -> None:
        self._open, self._lock = lru_cache(maxsize=2)(lambda job_id: Scan(data, job_id)), Lock()

    def scan(self, job_id: str) -> Scan:
        with self._lock:
            return self._open(job_id)

    def forget(self) -> None:
        """Drop the open scans, so that their files can be deleted."""
        self._open.cache_clear()


def png(image: Image.Image) -> bytes:
    """Encode an image as a PNG, favouring speed over size."""
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
