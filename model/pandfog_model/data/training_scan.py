"""A labelled scan on the network's grid."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pandfog.analysis.cleanup import left_side
from pandfog.analysis.severity import CUT_END_SHARE
from pandfog.image.arrays import Bytes, Floats, Indices
from pandfog.image.segments import CONSOLIDATION, GROUND_GLASS
from pandfog.inference.anatomy import coarse_shape, resize
from pandfog.inference.bundle import Bundle
from pandfog.inference.grid_fitting import GriddedScan
from pandfog.inference.preprocessing import Preprocessing
from pandfog.inference.slab import slab_ranges
from pandfog_model.data.manifest import UNKNOWN_KIND, UNLABELLED, LabelledScan, Row
from pandfog_model.data.teacher import TeacherPrediction
from pandfog_model.recipe import Recipe

SURE = 0.9
"""A teacher's label counts only beyond this probability, or training would reinforce its doubts."""
NO_EFFUSION_WEIGHT = 0.25
"""How firmly a volume without an effusion mask is taught to have none. Most have none."""
WHOLE_MM = 150
ANATOMY_SOURCE = {"pixel_mm": 1.25, "side_multiple": 32}
"""In serving, the anatomy network's voxels are averaged from a finer grid. So they are here."""
FINER = 0.72
"""The anatomy network's scans are held in smaller voxels than its own, because warping blurs."""


class Layer(IntEnum):
    """What is held for each voxel. All but the first are shares in 0..255."""

    GREY = 0
    LUNG = 1
    LESION = 2
    GROUND_GLASS = 3
    CONSOLIDATION = 4
    EFFUSION = 5
    OUTLINE_UNKNOWN = 6
    LESION_UNKNOWN = 7
    LEFT = 8


@dataclass(frozen=True)
class TrainingScan:
    """A scan and its soft masks, resampled as the network's preprocessing requires.

    Attributes:
        site: the hospital or collection that it is from.
        layers: (slices, rows, columns, `Layer`).
        spacing_mm: the size of a voxel along each axis.
        context: how many slices away the context slices lie.
        labels_sha256: the hash of the labels only, as a teacher's output varies between CPUs.
        has_lesion: whether the scan has a lesion mask, or is known to have no lesion.
        effusion_known: the weight of its effusion layer in the loss.
    """

    site: str
    layers: Bytes
    spacing_mm: tuple[float, ...]
    context: int
    labels_sha256: bytes
    has_lesion: bool
    effusion_known: float

    @classmethod
    def load(cls, row: Row, recipe: Recipe, teacher: Bundle | None = None) -> Self:
        """Read a manifest row and resample it to the recipe's grid.

        A teacher's predictions replace missing lung and lesion masks. They are blended into
        existing masks with the recipe's `teacher_weight`. Where there is no lesion mask, the
        teacher's lesions count on the slices that a radiologist marked. If no slices are listed,
        they count unless that weight is 0.
        """
        scan, settings = row.load(), recipe.preprocessing
        if recipe.network.task == "anatomy":
            settings = settings.model_copy(update=ANATOMY_SOURCE)
        with row.named_in_errors():
            gridded = GriddedScan.fit(scan.volume, settings, every_slice=True)
            images, grid = gridded.images, gridded.grid
            prediction = TeacherPrediction(scan.volume, teacher) if teacher else None

        def resampled(group: Iterable[int]) -> Bytes:
            weight = recipe.training.teacher_weight
            shares = (
                _shares(scan, z, prediction.axial(z) if prediction else None, weight) for z in group
            )
            return np.dstack([grid.resample(planes) for planes in zip(*shares, strict=True)])

        layers = np.empty((*grid.shape, len(Layer)), np.uint8)
        layers[..., Layer.GREY] = images
        for index, plane in enumerate(layers):
            plane[..., 1:-1] = resampled(grid.members(index, scan.volume.geometry))
        inside = np.maximum(layers[..., Layer.LUNG], layers[..., Layer.EFFUSION]) > 127
        left = left_side(inside[:, ::2, ::2], grid).repeat(2, axis=1).repeat(2, axis=2)
        layers[..., Layer.LEFT] = left * np.uint8(255)
        effusion_known = NO_EFFUSION_WEIGHT * (len(layers) > 1) if scan.effusion is None else 1
        loaded = cls(
            site=row.site,
            layers=layers,
            spacing_mm=grid.spacing_mm,
            context=grid.context,
            labels_sha256=_labels_sha256(scan),
            has_lesion=scan.lesion is not None or scan.is_marked_clear,
            effusion_known=effusion_known,
        )
        if recipe.network.task == "anatomy":
            return loaded.coarsened(FINER * recipe.preprocessing.pixel_mm)
        return loaded

    def coarsened(self, voxel_mm: float) -> Self:
        """Return the scan in cubic voxels of about this size."""
        fine = self.layers.shape[:3]
        shape = coarse_shape(fine, self.spacing_mm, voxel_mm)
        layers = np.stack([resize(self.layers[..., layer], shape) for layer in Layer], -1)
        spacing_mm = np.multiply(self.spacing_mm, fine) / shape
        return replace(self, layers=layers, spacing_mm=tuple(spacing_mm), context=0)

    def slab_bytes(self) -> Iterator[bytes]:
        """Yield the pixels of each slab, which identify the scan."""
        last = len(self.layers) - 1
        for span in slab_ranges(last + 1):
            needed = np.arange(span.start - self.context, span.stop + self.context).clip(0, last)
            yield self.layers[needed, :, :, Layer.GREY].tobytes()

    def lung_bounds(self) -> Indices:
        """Return the first and the last voxel of the lungs' box, or of the scan if it has none."""
        lung = np.maximum(self.layers[..., Layer.LUNG], self.layers[..., Layer.EFFUSION]) > 127
        lung |= not lung.any()
        lines = (lung.any(axis=others) for others in ((1, 2), (0, 2), (0, 1)))
        return np.array([np.flatnonzero(line)[[0, -1]] for line in lines]).T

    def clear_hu(self, settings: Preprocessing) -> float:
        """Estimate the usual density of the lung outside its lesions."""
        sample = self.layers[:, ::2, ::2]
        clear = (sample[..., Layer.LUNG] > 230) & (sample[..., Layer.LESION] < 25)
        if np.count_nonzero(clear) < 20:
            return -820.0
        grey = np.median(sample[..., Layer.GREY][clear])
        return min(float(np.interp(grey, (0, 255), settings.window_hu)), -680.0)

    def is_whole(self) -> bool:
        """Whether the scan holds the lungs from apex to base."""
        areas = np.count_nonzero(self.layers[..., Layer.LUNG] > 127, axis=(1, 2))
        is_long = np.count_nonzero(areas) * self.spacing_mm[0] >= WHOLE_MM
        return bool(is_long and max(areas[0], areas[-1]) < CUT_END_SHARE * areas.max())


def _shares(scan: LabelledScan, z: int, taught: Floats | None, weight: float) -> list[Bytes]:
    """Return the layers from `LUNG` to `LESION_UNKNOWN`, for one axial slice of the source."""
    nothing = np.zeros(scan.volume.geometry.axial_shape[1:], np.float32)
    effusion = nothing if scan.effusion is None else nothing + (scan.effusion[z] > 0)
    lung, lesion, solid = (nothing,) * 3 if taught is None else taught
    lung, lesion = lung * (1 - effusion), lesion * (1 - effusion)
    ground_glass, consolidation, weight = nothing, nothing, 0 if taught is None else weight
    if scan.lesion is not None:
        labels = scan.lesion[z]
        lesion, lesion_known = (1 - weight) * (labels > 0) + weight * lesion, nothing + 1
        unknown = weight * (labels == UNKNOWN_KIND)
        ground_glass = (labels == GROUND_GLASS.value) + unknown * (1 - solid)
        consolidation = (labels == CONSOLIDATION.value) + unknown * solid
    elif scan.is_marked_clear:
        lesion, lesion_known = nothing, nothing + 1
    else:
        # A slice that a radiologist left unmarked may still hold disease.
        is_believed = weight > 0 if scan.marked is None else scan.marked[z]
        sure = ((lesion > SURE) & is_believed) | ((lesion < 1 - SURE) & (taught is not None))
        lesion_known = np.maximum(sure, effusion)
    if scan.lung is not None and UNLABELLED not in scan.lung[z]:
        outlined = (scan.lung[z] > 0) * (1 - effusion)
        # Outlines that were drawn for another purpose leave out tumours and dense lung.
        disputed = (lung > 0.5) & (outlined == 0) & (scan.lesion is None)
        lung = np.where(disputed, lung, (1 - weight) * outlined + weight * lung)
        outline_known = nothing + ~disputed
        lesion_known = lesion_known * (~disputed | scan.is_marked_clear)
    elif taught is None:
        outline_known = np.maximum(lesion, effusion)
    else:
        outline_known = nothing + 1
    layers: tuple[NDArray[np.floating], ...] = (
        np.maximum(lung, lesion),
        lesion,
        ground_glass,
        consolidation,
        effusion,
        1 - outline_known,
        1 - lesion_known,
    )
    return [(255 * layer + 0.5).astype(np.uint8) for layer in layers]


def _labels_sha256(scan: LabelledScan) -> bytes:
    shape = scan.volume.geometry.axial_shape
    lung = np.full(shape, UNLABELLED, np.uint8) if scan.lung is None else scan.lung
    lesion = np.zeros(shape, np.uint8) if scan.lesion is None else scan.lesion
    labels = (lung, lesion, scan.effusion, scan.marked)
    return hashlib.sha256(b"".join(a.tobytes() for a in labels if a is not None)).digest()
