"""Dice of a bundle, through the same path that serves users. Needs no JAX."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import groupby
from statistics import mean

import numpy as np

from pandfog.arrays import Mask
from pandfog.bundle import Bundle
from pandfog.errors import UnsuitableScanError
from pandfog.pipeline import segment
from pandfog_model.manifest import UNLABELLED, Row

SMALLEST_LESION_VOXELS = 100
"""With fewer labelled voxels than this, a volume's Dice says little, and is left out of means."""


@dataclass(frozen=True)
class Overlap:
    shared: int
    predicted: int
    labelled: int

    @classmethod
    def of(cls, predicted: Mask, labelled: Mask) -> "Overlap":
        return cls(*(int(np.count_nonzero(mask)) for mask in (predicted & labelled, predicted, labelled)))

    @property
    def dice(self) -> float:
        total = self.predicted + self.labelled
        return 200 * self.shared / total if total else 100.0


@dataclass(frozen=True)
class Score:
    site: str
    name: str
    slices: int
    lesion: Overlap | None
    lung: Overlap | None
    refused: str | None

    @property
    def counts(self) -> bool:
        return self.slices == 1 or self.lesion is None or self.lesion.labelled >= SMALLEST_LESION_VOXELS

    def as_row(self) -> dict[str, object]:
        dice = {f"{name}_dice": o.dice if o else None for name, o in (("lesion", self.lesion), ("lung", self.lung))}
        note = self.refused or (None if self.counts else "almost no lesion: left out of the means")
        return {"site": self.site, "scan": self.name, "slices": self.slices, **dice, "note": note}


@dataclass(frozen=True)
class Summary:
    group: str
    scans: int
    lesion_dice: float | None
    lung_dice: float | None

    def as_row(self) -> dict[str, object]:
        return asdict(self)


def score(row: Row, bundle: Bundle) -> Score:
    """A scan that the model refuses scores as empty masks: it is a miss, not a gap."""
    scan, refused = row.load(), None
    geometry = scan.volume.geometry
    try:
        result = segment(scan.volume, model=bundle)
        lesion, lung = (geometry.to_axial(mask.T) > 0 for mask in (result.lesions, result.lungs))
    except UnsuitableScanError as error:
        lesion = lung = np.zeros(geometry.axial_shape, bool)
        refused = error.cause
    lung_overlap = None
    if scan.lung is not None and (known := scan.lung != UNLABELLED).any():
        lung_overlap = Overlap.of(lung & known, (scan.lung > 0) & known)
    lesion_overlap = None if scan.lesion is None else Overlap.of(lesion, scan.lesion > 0)
    return Score(row.site, row.image.name, geometry.axial_shape[0], lesion_overlap, lung_overlap, refused)


def summarise(scores: Iterable[Score]) -> list[Summary]:
    """By site, then over all volumes. Volumes are averaged one by one; a site's single slices are pooled, apart."""
    counted = sorted((s for s in scores if s.counts), key=lambda s: (s.slices == 1, s.site))
    groups = [
        (f"{site}, {'single slices' if single else 'volumes'}", list(group))
        for (single, site), group in groupby(counted, lambda s: (s.slices == 1, s.site))
    ]
    groups.append(("all volumes", [s for s in counted if s.slices > 1]))
    return [
        Summary(
            name,
            len(group),
            *(_dice([getattr(s, mask) for s in group], group[0].slices == 1) for mask in ("lesion", "lung")),
        )
        for name, group in groups
        if group
    ]


def _dice(overlaps: list[Overlap | None], pooled: bool) -> float | None:
    if not (present := [overlap for overlap in overlaps if overlap]):
        return None
    if pooled:
        return Overlap(*np.sum([(o.shared, o.predicted, o.labelled) for o in present], axis=0).tolist()).dice
    return mean(overlap.dice for overlap in present)
