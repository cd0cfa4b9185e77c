"""How closely a bundle's lobes match the labelled ones."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from pandfog.analysis.lobes import Fissures
from pandfog.image.arrays import Bytes
from pandfog.image.lobes import FIVE_LOBES, LUNG_OF_LOBE
from pandfog.image.segmentation import look_up
from pandfog.inference.bundle import Bundle
from pandfog.inference.fissures import estimate_fissures
from pandfog.pipeline import segment
from pandfog_model.lobes.manifest import LobeRow

MEASURES = ("mean_dice", *(lobe.key for lobe in FIVE_LOBES))


def score_lobes(row: LobeRow, bundle: Bundle) -> dict[str, Any]:
    """Return the Dice of each lobe in percent, and their mean.

    A row with a scan is scored from that scan alone, and scores 0 if it gets no lobes. Any other is
    scored from the shape of its labelled lungs.
    """
    volume, labelled = row.load()
    if row.has_scan:
        with row.named_in_errors():
            lobes = segment(volume, model=bundle).lobes
        found = np.zeros_like(labelled) if lobes is None else volume.geometry.to_axial(lobes.T)
    else:
        found = lobes_by_shape(look_up(LUNG_OF_LOBE, labelled), bundle)
    pairs = ((found == lobe.value, labelled == lobe.value) for lobe in FIVE_LOBES)
    dice = [float(200 * (a & b).sum() / (a.sum() + b.sum())) for a, b in pairs]
    about = {
        "source": row.site,
        "patient": row.patient,
        "from": "scan" if row.has_scan else "shape",
    }
    return about | dict(zip(MEASURES, (fmean(dice), *dice), strict=True))


def lobes_by_shape(lungs: Bytes, bundle: Bundle) -> Bytes:
    """Divide a lung mask in axial order, with no scan to show the fissures."""
    fissures = Fissures(estimate_fissures(lungs, bundle))
    return np.stack(list(fissures.planes(iter(lungs), tuple(map(np.arange, lungs.shape)))))


def means(scores: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Average the scores that came from shapes, and those that came from scans."""
    groups = {kind: [s for s in scores if s["from"] == kind] for kind in ("shape", "scan")}
    return [
        {"from": kind, "masks": len(group)} | {m: fmean(s[m] for s in group) for m in MEASURES}
        for kind, group in groups.items()
        if group
    ]
