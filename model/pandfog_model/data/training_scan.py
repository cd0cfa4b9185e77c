"""A labelled scan on the network's grid."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pandfog.image.arrays import Bytes, Floats
from pandfog.image.segments import CONSOLIDATION, GROUND_GLASS
from pandfog.inference.bundle import Bundle
from pandfog.inference.preprocessing import network_input
from pandfog.inference.slab import SLAB_SLICES, Slab
from pandfog.pipeline import prepare
from pandfog_model.data.manifest import UNKNOWN_KIND, UNLABELLED, Row
from pandfog_model.data.teacher import TeacherPrediction
from pandfog_model.recipe import Recipe


@dataclass(frozen=True)
class TrainingScan:
    """A scan and its soft masks, resampled as the network's preprocessing requires.

    `has_lung` says which slices have lung labels, `has_lesion` whether the scan has a lesion mask,
    and `taught` whether a teacher contributed to the masks.
    """

    site: str
    slabs: list[Slab]
    masks: Bytes
    """Per pixel, the shares in 0..255 that are lung, lesion, ground glass, consolidation."""
    labels_sha256: bytes
    """The hash of the labels only, because a teacher's output varies slightly between CPUs."""
    has_lung: NDArray[np.bool_]
    has_lesion: bool
    taught: bool
    lung_slices: NDArray[np.intp]
    lesion_slices: NDArray[np.intp]

    @classmethod
    def load(cls, row: Row, recipe: Recipe, teacher: Bundle | None = None) -> Self:
        """Read a manifest row and resample it to the recipe's grid.

        A teacher's predictions replace missing lung and lesion masks. They are blended into
        existing masks with the recipe's `teacher_weight`.
        """
        scan = row.load()
        with row.named_in_errors():
            prepared = prepare(scan.volume, recipe.preprocessing, every_slice=True)
            slabs = list(prepared.slabs())
            prediction = TeacherPrediction(scan.volume, teacher) if teacher else None
        grid, shape = prepared.grid, scan.volume.geometry.axial_shape
        lesion = np.zeros(shape, np.uint8) if scan.lesion is None else scan.lesion
        lung = np.full(shape, UNLABELLED, np.uint8) if scan.lung is None else scan.lung
        labelled = ~(lung == UNLABELLED).any(axis=(1, 2))

        def shares(z: int) -> list[Bytes]:
            marked = lesion[z] > 0
            kinds = lesion[z] == GROUND_GLASS.value, lesion[z] == CONSOLIDATION.value
            layers = [
                m * np.uint8(255) for m in ((lung[z] > 0) & (lung[z] != UNLABELLED), marked, *kinds)
            ]
            if prediction:
                taught = prediction.axial(z)
                for index, has_label in enumerate((labelled[z], scan.lesion is not None)):
                    weight = recipe.training.teacher_weight if has_label else 1
                    layers[index] = np.rint(
                        (1 - weight) * layers[index] + weight * taught[..., index]
                    ).astype(np.uint8)
                unknown = (lesion[z] == UNKNOWN_KIND) * np.float32(recipe.training.teacher_weight)
                layers[2] += (unknown * (255 - taught[..., 2])).astype(np.uint8)
                layers[3] += (unknown * taught[..., 2]).astype(np.uint8)
            layers[0] = np.maximum(layers[0], layers[1])
            return layers

        def resampled(group: Iterable[int]) -> Bytes:
            layers = zip(*map(shares, group), strict=True)
            return np.dstack([grid.resample(planes) for planes in layers])

        groups = [grid.members(index, scan.volume.geometry) for index in range(grid.shape[0])]
        masks = np.stack([resampled(group) for group in groups])
        present = masks.max(axis=(1, 2)) > 127
        return cls(
            site=row.site,
            slabs=slabs,
            masks=masks,
            labels_sha256=hashlib.sha256(lung.tobytes() + lesion.tobytes()).digest(),
            has_lung=np.array([labelled[g].all() or bool(prediction) for g in groups]),
            has_lesion=scan.lesion is not None,
            taught=bool(prediction),
            lung_slices=np.flatnonzero(present[:, 0]),
            lesion_slices=np.flatnonzero(present[:, 1] & (scan.lesion is not None)),
        )

    def image(self, index: int) -> Floats:
        """Return the input that the served network gets for this slice, with channels last."""
        slab = self.slabs[index // SLAB_SLICES]
        return np.ascontiguousarray(
            network_input(slab.slices, index % SLAB_SLICES, slab.context).transpose(1, 2, 0)
        )

    def lungs(self, index: int) -> Bytes:
        """Return the lung mask of each of the image's three channels.

        Where a neighbouring slice has no lung labels, the slice's own mask is used.
        """
        near = np.clip(index + np.array([-1, 0, 1]) * self.slabs[0].context, 0, len(self.masks) - 1)
        return np.dstack([self.masks[n if self.has_lung[n] else index, :, :, 0] for n in near])
