"""The three steps that every scan goes through: `prepare`, `infer_slab` and `finish`.

`segment` runs all three in one process.
"""

from collections import deque
from collections.abc import Iterator
from os import PathLike
from time import perf_counter

import numpy as np

from pandfog.analysis.cleanup import exposed_share_of, to_segmentation
from pandfog.analysis.measurements import measure
from pandfog.analysis.severity import assess, require_chest, require_no_blanks
from pandfog.errors import UnsuitableScanError
from pandfog.image.arrays import Bytes, Hounsfield
from pandfog.image.grid import Grid
from pandfog.image.hounsfield import require_hounsfield
from pandfog.image.segmentation import Segmentation
from pandfog.image.volume import Volume
from pandfog.inference.bundle import Bundle, load_bundle
from pandfog.inference.grid_fitting import fit_grid, sample_indices, seen_slices
from pandfog.inference.preprocessing import Preprocessing
from pandfog.inference.runtime import check_known_answer, infer_slab
from pandfog.inference.slab import Slab, slab_ranges
from pandfog.process.cores import thread_pool
from pandfog.results.report import Model, Placement, Report, SourceSummary
from pandfog.results.result import Result, load_writers
from pandfog.scans import read_scan

__all__ = ["Prepared", "finish", "infer_slab", "measure_segmentation", "prepare", "segment"]


class Prepared:
    """A volume whose grid is fixed. Its slabs are made as they are asked for."""

    def __init__(
        self, volume: Volume, grid: Grid, settings: Preprocessing, sample: dict[int, Hounsfield]
    ) -> None:
        self.volume, self.grid = volume, grid
        self.images = np.empty(grid.shape, np.uint8)
        """The scan on the grid. It is complete once all slabs have been taken."""
        self._settings, self._sample = settings, sample

    def slabs(self) -> Iterator[Slab]:
        """Yield the slabs in order, while other threads decode the slices of later ones."""
        with thread_pool() as pool:
            filled = [pool.submit(self._fill, index) for index in range(len(self.images))]
            for span in slab_ranges(len(self.images)):
                needed = self.grid.with_context(span.start, span.stop)
                for index in needed:
                    filled[index].result()
                yield Slab(self.images[needed], self.grid.context)

    def _fill(self, index: int) -> None:
        """Make one grid slice. Slices that the network skips are decoded too, to find damage."""
        members = self.grid.members(index, self.volume.geometry)
        planes = {
            z: self._sample[z] if z in self._sample else self.volume.axial(z) for z in members
        }
        blank = [z for z, plane in planes.items() if len(planes) > 1 and plane.min() == plane.max()]
        # A blank slice is passed on even if the network would skip it, so that `finish` finds it.
        used = blank[:1] or seen_slices(self.grid, index, self.volume.geometry, self._settings)
        self.images[index] = self.grid.resample([self._settings.to_grey(planes[z]) for z in used])


def prepare(volume: Volume, settings: Preprocessing, *, every_slice: bool = False) -> Prepared:
    """Check a sample of a volume's slices, and lay the network's grid on the body.

    Args:
        volume: the scan.
        settings: the preprocessing that the network was trained with, from its bundle's manifest.
        every_slice: turn slice subsampling off, so that the network sees all thin slices and not
            one in about 2.5 mm.

    Returns:
        The volume with its grid, from which the slabs are taken.

    Raises:
        UnsuitableScanError: if the scan is not in Hounsfield units, or shows only air.
        PandfogError: if a sampled slice is damaged or can't be read.
    """
    indices = sample_indices(volume.geometry)
    with thread_pool() as pool:
        sample = list(pool.map(volume.axial, indices))
    require_hounsfield(sample)
    grid = fit_grid(volume.geometry, sample, settings, every_slice=every_slice)
    return Prepared(volume, grid, settings, dict(zip(indices, sample, strict=True)))


def finish(
    volume: Volume,
    grid: Grid,
    images: Bytes,
    labels: Bytes,
    *,
    bundle: Bundle,
    placement: Placement,
    timings: dict[str, float],
) -> Result:
    """Clean up the labels of all slabs in 3D, then measure and grade the scan.

    Args:
        volume: the scan.
        grid: the grid that `prepare` laid on it.
        images: the scan on that grid.
        labels: the labels of all slabs, in order. They are changed in place.
        bundle: the model that gave the labels.
        placement: how many slices were labelled at the edge and in the cloud.
        timings: the seconds that each earlier step took, for the report.

    Returns:
        The masks and the report.

    Raises:
        DamagedScanError: if slices in the middle of the scan are blank.
        UnsuitableScanError: if the scan does not show a chest.
    """
    started = perf_counter()
    require_no_blanks(images)
    segmentation, exposed_share = to_segmentation(
        labels, images, grid, volume.geometry, bundle.manifest
    )
    timings = timings | {"finish_s": perf_counter() - started}
    return _result(volume, segmentation, images, exposed_share, bundle, placement, timings)


def measure_segmentation(volume: Volume, segmentation: Segmentation, bundle: Bundle) -> Result:
    """Measure and grade masks that a user gave or edited. They are not cleaned up.

    Args:
        volume: the scan.
        segmentation: its masks, on any grid.
        bundle: the model that the report names. Its network is not run.

    Returns:
        The masks and the report, ready to be saved.

    Raises:
        UnsuitableScanError: if the masks are of another scan, or show no chest.
    """
    if segmentation.geometry != volume.geometry:
        raise UnsuitableScanError("The masks are not this scan's", "Give those that are.")
    settings = bundle.manifest.preprocessing
    prepared = Prepared(volume, segmentation.grid, settings, {})
    deque(prepared.slabs(), maxlen=0)
    exposed_share = exposed_share_of(segmentation, prepared.images, settings)
    placement = Placement(edge=0, cloud=0)
    return _result(volume, segmentation, prepared.images, exposed_share, bundle, placement, {})


def _result(
    volume: Volume,
    segmentation: Segmentation,
    images: Bytes,
    exposed_share: float,
    bundle: Bundle,
    placement: Placement,
    timings: dict[str, float],
) -> Result:
    """Check, measure and grade a segmentation. `images` is the scan on its grid."""
    started = perf_counter()
    settings = bundle.manifest.preprocessing
    require_chest(segmentation, images, settings, volume.source.choice)
    lungs, segments = measure(segmentation)
    severity, warnings = assess(lungs, segmentation, exposed_share, volume.source.age_years)
    timings = timings | {"finish_s": timings.get("finish_s", 0) + perf_counter() - started}
    report = Report(
        lungs=lungs,
        segments=segments,
        severity=severity,
        source=SourceSummary.of(volume),
        warnings=[*volume.source.warnings, *warnings],
        model=Model(
            name=bundle.manifest.name, sha256=bundle.sha256, licence=bundle.manifest.licence
        ),
        slices_per_outline=segmentation.grid.group,
        placement=placement,
        timings={name: round(seconds, 3) for name, seconds in timings.items()},
    )
    return Result(report, segmentation, volume, images, settings)


def segment(
    scan: str | PathLike[str] | Volume,
    *,
    model: str | PathLike[str] | Bundle | None = None,
    series: str | int | None = None,
    every_slice: bool = False,
) -> Result:
    """Segment and measure one scan in this process, on every core.

    Args:
        scan: a DICOM folder, zip or file, a NIfTI file, or a `Volume`.
        model: a bundle or its path. The default is the shipped model.
        series: the number or UID of the DICOM series to use. The default is the best suited.
        every_slice: turn slice subsampling off, so that the network sees all thin slices and not
            one in about 2.5 mm.

    Returns:
        The masks and the report. Nothing is written until `Result.save` is called.

    Raises:
        ScanError: if the input is damaged, too large, or not a chest CT.
        UnreadableError: if the system keeps the input from being read.
        BundleError: if the model can't be loaded, or gets its known answer wrong.
    """
    started = perf_counter()
    bundle = model if isinstance(model, Bundle) else load_bundle(model)
    with thread_pool(1) as background:
        checked = background.submit(check_known_answer, bundle)
        volume = scan if isinstance(scan, Volume) else read_scan(scan, series=series)
        prepared = prepare(volume, bundle.manifest.preprocessing, every_slice=every_slice)
        checked.result()
        background.submit(load_writers)
        opened, labels = perf_counter(), np.empty_like(prepared.images)
        for span, slab in zip(slab_ranges(len(labels)), prepared.slabs(), strict=True):
            labels[span.start : span.stop] = infer_slab(slab, bundle)
    timings = {"open_s": opened - started, "infer_s": perf_counter() - opened}
    placement = Placement(edge=volume.geometry.axial_shape[0], cloud=0)
    return finish(
        volume,
        prepared.grid,
        prepared.images,
        labels,
        bundle=bundle,
        placement=placement,
        timings=timings,
    )
