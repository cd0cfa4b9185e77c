"""The lobes of a result whose lungs or lobes a user gave."""

from collections.abc import Iterator

import numpy as np

from pandfog.analysis.lobes import Fissures
from pandfog.errors import UnsuitableScanError
from pandfog.image.arrays import Bytes
from pandfog.image.grid import Grid
from pandfog.image.lobes import FIVE_LOBES, LUNG_OF_LOBE
from pandfog.image.segmentation import Segmentation, look_up
from pandfog.image.segments import LEFT_LUNG, LOBES, LUNGS
from pandfog.inference.bundle import Bundle
from pandfog.inference.fissures import FISSURES

UNCOVERED_SHARE = 0.25
"""Given lobes that leave out more of the lungs are not those lungs' lobes."""
NUMBERING = ", ".join(f"{lobe.value} {lobe.name.lower()}" for lobe in FIVE_LOBES)


def require_usual_numbering(lobes: Bytes) -> None:
    """Refuse an empty mask, and one whose lobes can't be those that their values stand for."""
    if not lobes.any():
        raise UnsuitableScanError("The given lobe mask is empty", "Give one that marks the lobes.")
    if lobes.max() <= LEFT_LUNG.value:
        raise UnsuitableScanError(
            "The given lobe mask has no value above 2, like a mask of lungs",
            f"Give it as the lungs, or number the lobes {NUMBERING}.",
        )
    sample = lobes[:, ::4, ::4]
    voxels = {lobe: np.argwhere(sample == lobe.value) for lobe in FIVE_LOBES}
    centres = {lobe: found.mean(axis=0) for lobe, found in voxels.items() if len(found)}
    pairs = [(a, b, 2) for a in centres for b in centres if a.lung.value < b.lung.value]
    pairs += [(a, f.beyond, f.axis) for f in FISSURES for a in f.before]
    for first, second, axis in pairs:
        if {first, second} <= set(centres) and centres[first][axis] > centres[second][axis]:
            raise UnsuitableScanError(
                f"By the scan's header, the {first.name.lower()} lobe and the "
                f"{second.name.lower()} lobe lie the wrong way round",
                f"Number the lobes {NUMBERING}. If they are, the header is wrong.",
            )


def with_given_lobes(
    joined: Segmentation, given: Bytes | None, grid: Grid, images: Bytes, bundle: Bundle
) -> tuple[Segmentation, list[str]]:
    """Divide exactly the lungs into lobes: the given ones where they fit, and estimates elsewhere.

    Args:
        joined: the other masks, on the scan's voxels. Its labels are changed in place.
        given: the user's lobes, in axial order.
        grid: the network's grid. Estimating on it gives a result's own lungs their lobes again.
        images: the scan on that grid.
        bundle: the model.

    Returns:
        The segmentation with lobes, and a note for each way in which the given ones did not fit.

    Raises:
        UnsuitableScanError: if the given lobes leave out much of the lungs.
    """
    geometry, table = joined.geometry, joined.values[LUNGS]
    _, rows, columns = grid.middle_voxels(geometry)
    sampled = look_up(table, joined.labels[:, rows[:, None], columns])
    on_grid = np.maximum.reduceat(sampled, range(0, len(sampled), grid.group))
    fissures = Fissures.estimate(on_grid, grid, images, bundle)
    # Each plane is read here just before `adding_mask` overwrites it.
    lungs = (look_up(table, labels) for labels in joined.labels)
    estimates = fissures.planes(lungs, grid.nearest_cells(geometry))
    if given is None:
        return joined.adding_mask(LOBES, estimates, "model"), []
    uncovered = outside = 0

    def fitted() -> Iterator[Bytes]:
        nonlocal uncovered, outside
        for theirs, ours in zip(given, estimates, strict=True):
            fits = look_up(LUNG_OF_LOBE, theirs) == look_up(LUNG_OF_LOBE, ours)
            uncovered += int(np.count_nonzero(ours[~fits]))
            outside += int(np.count_nonzero(theirs[~fits]))
            yield np.where(fits, theirs, ours)

    total, divided = joined.lung_cells.sum(), joined.adding_mask(LOBES, fitted(), "given")
    if uncovered > UNCOVERED_SHARE * total:
        raise UnsuitableScanError(
            f"The given lobes leave out {uncovered / total:.0%} of the lungs",
            "Give all the lobes of these lungs, or none.",
        )
    voxel_ml = np.prod(geometry.spacing_mm) / 1000
    notes = {
        "of lung lie in no given lobe, so their lobe is estimated": uncovered,
        "of the given lobes lie outside their lung, and are left out": outside,
    }
    return divided, [f"{n * voxel_ml:.1f} ml {words}." for words, n in notes.items() if n]
