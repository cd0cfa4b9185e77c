"""How dense the lungs are and where their opacity lies, from the source's own voxels."""

from collections.abc import Iterator
from dataclasses import dataclass
from threading import Lock
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from pandfog.image.arrays import Bytes, Hounsfield, Indices, Mask
from pandfog.image.lobes import FIVE_LOBES
from pandfog.image.segmentation import Segmentation, look_up
from pandfog.image.segments import LESIONS, LOBES, LUNGS, SIDES
from pandfog.image.source import SHARP_KERNEL
from pandfog.image.volume import AIR_HU, Volume
from pandfog.process.cores import thread_pool

LOW_ATTENUATION_BELOW_HU = -950
WELL_AERATED_HU = (-950, -700)
"""Both ends count. The range is that of Colombi et al. 2020, doi:10.1148/radiol.2020201433."""
PERIPHERY_MM = 15
HISTOGRAM_EDGES_HU = range(-1000, 201, 50)
"""The histogram has a bin below the first edge, between each two, and from the last upwards."""
PARTS, BINS = len(FIVE_LOBES) + 1, HISTOGRAM_EDGES_HU[-1] + 1 - AIR_HU
RELIABLE_THICKNESS_MM, RELIABLE_NOISE_HU = 3.0, 40


@dataclass(frozen=True)
class Densities:
    """Sums over each part of the lungs: each lobe if there are lobes, or else each lung.

    Attributes:
        parts: for each label of the segmentation, its part. 0 is outside the lungs.
        by_hu: for each part, how much of it has each whole HU, from `AIR_HU` to the last edge.
        total_hu: for each part, the sum of its HU, weighted as `by_hu` is.
        opacity: for each part, how much of its opacity is central, and how much peripheral.
    """

    parts: Bytes
    by_hu: NDArray[np.float64]
    total_hu: NDArray[np.float64]
    opacity: NDArray[np.float64]

    @classmethod
    def of(cls, segmentation: Segmentation, volume: Volume) -> Self:
        """Read each slice that holds lung. A slice counts by its thickness."""
        geometry, grid, values = volume.geometry, segmentation.grid, segmentation.values
        parts, (_, rows, columns) = values.get(LOBES, values[LUNGS]), grid.cells(geometry)
        thickness_mm = geometry.axial_thickness_mm
        sums = cls(parts, np.zeros((PARTS, BINS)), np.zeros(PARTS), np.zeros((PARTS, 2)))
        adding = Lock()

        def add_slices_of(index: int) -> None:
            cells = segmentation.labels[index]
            in_lungs = look_up(parts, cells) > 0
            box = _span(rows, in_lungs.any(axis=1)), _span(columns, in_lungs.any(axis=0))
            labels = cells.take(columns[box[1]], axis=1).take(rows[box[0]], axis=0)
            part, lungs, lesions = (
                look_up(t, labels) for t in (parts, values[LUNGS], values[LESIONS])
            )
            lung, opaque = part > 0, lesions > 0
            if not lung.any():  # The grid is finer than the source, and no voxel lies in its lung.
                return
            where = 2 * part[opaque] + _periphery(lungs, geometry.axial_spacing_mm[1:])[opaque]
            opacity, own = np.bincount(where, minlength=2 * PARTS).reshape(PARTS, 2), part[lung]
            for z in grid.members(index, geometry):
                by_hu, total_hu = _counted(volume.axial(z)[box][lung], own)
                with adding:
                    sums.by_hu[:] += thickness_mm[z] * by_hu
                    sums.total_hu[:] += thickness_mm[z] * total_hu
                    sums.opacity[:] += thickness_mm[z] * opacity

        with thread_pool() as pool:
            list(pool.map(add_slices_of, np.flatnonzero(segmentation.lung_cells.any(0)).tolist()))
        return sums

    def figures(self, labels: Mask) -> dict[str, Any]:
        """The fields of `LungFigures` for the whole parts that these labels make up."""
        chosen = np.isin(np.arange(PARTS), self.parts[labels])
        by_hu, (central, peripheral) = (a[chosen].sum(axis=0) for a in (self.by_hu, self.opacity))
        if not (total := by_hu.sum()):
            return {}
        percent, (lowest, highest) = 100 * by_hu / total, WELL_AERATED_HU
        starts = np.array([AIR_HU, *HISTOGRAM_EDGES_HU]) - AIR_HU
        opacity = central + peripheral
        return {
            "mean_hu": round(self.total_hu[chosen].sum() / total, 1),
            "low_attenuation_percent": round(percent[: LOW_ATTENUATION_BELOW_HU - AIR_HU].sum(), 2),
            "well_aerated_percent": round(percent[lowest - AIR_HU : highest + 1 - AIR_HU].sum(), 2),
            "peripheral_percent": round(100 * peripheral / opacity, 2) if opacity else None,
            "histogram_percent": np.add.reduceat(percent, starts).round(2).tolist(),
        }


def density_warnings(segmentation: Segmentation, volume: Volume) -> Iterator[str]:
    """Yield a warning if the slices' thickness, kernel or noise shifts the density figures."""
    source, causes = volume.source, []
    thickness_mm = source.slice_thickness_mm or max(volume.geometry.spacing_mm)
    if round(thickness_mm, 1) > RELIABLE_THICKNESS_MM:
        causes.append(f"slices {thickness_mm:.1f} mm thick")
    if SHARP_KERNEL.search(source.kernel):
        causes.append("a sharp kernel")
    elif _noise_hu(segmentation, volume) > RELIABLE_NOISE_HU:
        causes.append("this much noise, as from a sharp kernel or a low dose")
    if causes:
        yield (
            f"The well-aerated and low-attenuation percentages are unreliable with "
            f"{' and '.join(causes)}."
        )


def _noise_hu(segmentation: Segmentation, volume: Volume) -> float:
    """Estimate the noise in the lungs' widest slice, by the median step between two pixels."""
    grid, index = segmentation.grid, int(segmentation.lung_cells.sum(axis=0).argmax())
    _, rows, columns = grid.nearest_cells(volume.geometry)
    lung = look_up(segmentation.values[LUNGS], segmentation.labels[index])[np.ix_(rows, columns)]
    hu = volume.axial(grid.members(index, volume.geometry)[0])
    steps = np.diff(hu.astype(np.int32))[lung[:, 1:] > 0]
    return float(np.median(abs(steps))) / (0.6745 * 2**0.5) if steps.size else 0


def _span(cells: Indices, marked: Any) -> slice:
    """The run of the source's rows or columns that holds all the marked cells."""
    found = np.flatnonzero((cells >= 0) & marked[cells])
    return slice(found[0], found[-1] + 1) if len(found) else slice(0)


def _counted(hu: Hounsfield, part: Bytes) -> tuple[Indices, Indices]:
    """For each part, the count of its voxels in each of `BINS`, and the sum of their HU."""
    keys = (hu.astype(np.intp) - AIR_HU) * PARTS + part
    size = PARTS * max(BINS, int(keys.max()) // PARTS + 1)
    counts = np.bincount(keys, minlength=size).reshape(-1, PARTS).T
    total_hu = counts @ np.arange(AIR_HU, AIR_HU + counts.shape[1])
    counts[:, BINS - 1] += counts[:, BINS:].sum(axis=1)
    return counts[:, :BINS], total_hu


def _periphery(lungs: Bytes, spacing_mm: tuple[float, ...]) -> Mask:
    """Mark the lung that lies within `PERIPHERY_MM` of the chest wall, in one axial slice."""
    right, left = (lungs == side.value for side in SIDES)
    return _near_wall(right, *spacing_mm) | _near_wall(left[:, ::-1], *spacing_mm)[:, ::-1]


def _near_wall(lung: Mask, row_mm: float, column_mm: float) -> Mask:
    """Mark the periphery of a lung whose outer side comes first in each row.

    The chest wall is what lies before the lung in its rows, and the rows in front of it and behind
    it. The mediastinum and the diaphragm are neither.
    """
    reach, width = int(PERIPHERY_MM / row_mm), lung.shape[1]
    across = np.sqrt(PERIPHERY_MM**2 - (np.arange(-reach, reach + 1) * row_mm) ** 2) // column_mm
    wall = np.full(len(lung) + 2 * reach, width)
    wall[reach : reach + len(lung)] = np.where(lung.any(axis=1), lung.argmax(axis=1), width)
    rim = (sliding_window_view(wall, len(across)) + across).max(axis=1).astype(np.int16)
    return np.asarray(lung & (np.arange(width, dtype=np.int16) < rim[:, None]))
