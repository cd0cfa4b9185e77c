"""Millilitres and percentages, counted on the source's own voxels."""

import numpy as np
from numpy.typing import NDArray

from pandfog.image.labels import LEFT_BIT, Tissue
from pandfog.image.masks import Masks
from pandfog.results.report import LungFigures, Lungs


def measure_lungs(masks: Masks) -> Lungs:
    geometry = masks.volume.geometry
    voxels = masks.voxels_per_label
    volumes_ml = (
        (voxels * np.array(geometry.thickness_mm)[:, None]).sum(axis=0)
        * geometry.pixel_area_mm2
        / 1000
    )
    right, left = volumes_ml[:LEFT_BIT], volumes_ml[LEFT_BIT:]
    return Lungs(right=_figures(right), left=_figures(left), total=_figures(right + left))


def _figures(by_tissue_ml: NDArray[np.float64]) -> LungFigures:
    volume_ml = by_tissue_ml[Tissue.CLEAR :].sum()
    return LungFigures(
        volume_ml=round(volume_ml, 2),
        ground_glass_ml=round(by_tissue_ml[Tissue.GROUND_GLASS], 2),
        consolidation_ml=round(by_tissue_ml[Tissue.CONSOLIDATION], 2),
        involved_percent=round(100 * by_tissue_ml[Tissue.GROUND_GLASS :].sum() / volume_ml, 2)
        if volume_ml
        else None,
    )
