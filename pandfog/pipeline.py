"""The three steps that every scan goes through: `prepare`, `infer_slab` and `finish`.

`segment` runs all three in one process.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from os import PathLike
from time import perf_counter

import numpy as np

from pandfog.analysis.cleanup import exposed_share_of
from pandfog.analysis.densities import density_warnings
from pandfog.analysis.given_lobes import require_usual_numbering, with_given_lobes
from pandfog.analysis.given_masks import GIVEN_VALUES, join
from pandfog.analysis.header_check import HeaderCheck, check_header
from pandfog.analysis.lobes import is_long_enough, with_estimated_lobes
from pandfog.analysis.measurements import figures_of, with_ranges
from pandfog.analysis.outline import Outline, outline_of
from pandfog.analysis.severity import Checks, assess, require_chest, require_no_blanks, scored
from pandfog.errors import UnsuitableScanError
from pandfog.image.arrays import Bytes, Slices, whole
from pandfog.image.grid import Grid
from pandfog.image.segmentation import Segmentation
from pandfog.image.segments import EFFUSION, LESIONS, LOBES, LUNGS
from pandfog.image.volume import Volume
from pandfog.inference.anatomy import Anatomy, find_anatomy
from pandfog.inference.bundle import Bundle, load_bundle
from pandfog.inference.grid_fitting import GriddedScan
from pandfog.inference.labelling import label_slabs, slabs_of
from pandfog.inference.runtime import check_known_answer, infer_slab
from pandfog.inference.slab import Slab
from pandfog.process.cores import thread_pool
from pandfog.process.release import release
from pandfog.results.report import NOT_ASSESSED, Model, Placement, Report, SourceSummary
from pandfog.results.result import Result, load_writers
from pandfog.results.wording import TOO_SHORT, about_lobes, given_masks
from pandfog.scans import read_scan, require_exists
from pandfog.storage.kept_planes import keeping_planes

__all__ = ["Prepared", "finish", "infer_slab", "measure", "measure_again", "prepare", "segment"]

Scan = str | PathLike[str] | Volume
MaskFile = str | PathLike[str] | None


class Prepared:
    """A volume whose grid is fixed. It is decoded when its images, anatomy or slabs are read."""

    def __init__(self, gridded: GriddedScan, bundle: Bundle) -> None:
        self.grid, self._gridded, self._bundle = gridded.grid, gridded, bundle

    @property
    def images(self) -> Bytes:
        """The scan on the grid."""
        return self._gridded.images

    @cached_property
    def anatomy(self) -> Anatomy | None:
        """What the anatomy network finds, or None for a scan that is too short to tell."""
        return find_anatomy(self.images, self.grid, self._bundle)

    def slabs(self) -> Iterator[Slab]:
        """Yield the slabs in order, each with its part of the anatomy if the model needs that."""
        anatomy = self.anatomy if self._bundle.manifest.needs_guide else None
        return slabs_of(self.images, self.grid, anatomy)

    def labels(self) -> Bytes:
        """Label every slab in this process."""
        return label_slabs(self.slabs(), self._bundle, np.empty_like(self.images))

    def outline(self) -> Outline:
        """Label the scan in this process and clean the labels up, without measuring them."""
        check_known_answer(self._bundle)
        require_no_blanks(self.images)
        geometry = self._gridded.volume.geometry
        return outline_of(
            self.labels(), self.images, self.grid, geometry, self._bundle, self.anatomy
        )


def prepare(volume: Volume, bundle: Bundle, *, every_slice: bool = False) -> Prepared:
    """Check a sample of a volume's slices, and lay the network's grid on the body.

    Args:
        volume: the scan.
        bundle: the model that will label it.
        every_slice: turn slice subsampling off, so that the network sees all thin slices and not
            one in about 2.5 mm.

    Returns:
        The volume with its grid, from which the slabs are taken.

    Raises:
        UnsuitableScanError: if the scan is not in Hounsfield units, or shows only air.
        PandfogError: if a sampled slice is damaged or can't be read.
    """
    settings = bundle.manifest.preprocessing
    return Prepared(GriddedScan.fit(volume, settings, every_slice=every_slice), bundle)


def finish(
    volume: Volume,
    grid: Grid,
    images: Slices,
    labels: Bytes,
    *,
    anatomy: Anatomy | None,
    bundle: Bundle,
    placement: Placement,
    timings: dict[str, float],
) -> Result:
    """Clean up the labels of all slabs in 3D, then measure and grade the scan.

    If the labels are in doubt, the bundle's second opinion labels the whole scan again here.

    Args:
        volume: the scan.
        grid: the grid that `prepare` laid on it.
        images: the scan on that grid.
        labels: the labels of all slabs, in order. They are changed in place.
        anatomy: what `prepare` found. If it is None, the anatomy network is run here.
        bundle: the model that gave the labels.
        placement: how many slices were labelled at the edge and in the cloud.
        timings: the seconds that each earlier step took, for the report.

    Returns:
        The masks and the report.

    Raises:
        DamagedScanError: if slices in the middle of the scan are blank.
        UnsuitableScanError: if the scan does not show a chest.
    """
    started, manifest = perf_counter(), bundle.manifest
    require_no_blanks(images)
    anatomy = anatomy or find_anatomy(images, grid, bundle)
    segmentation, exposed_share, doubts = outline_of(
        labels, images, grid, volume.geometry, bundle, anatomy
    )
    require_chest(segmentation, images, manifest.preprocessing, volume.source.choice)
    pose = anatomy.pose if anatomy else None
    checks = Checks(
        exposed_share=exposed_share,
        in_view=pose.in_view if pose else None,
        header=check_header(pose, volume),
        doubts=doubts,
    )
    if checks.show_lobes:
        segmentation = with_estimated_lobes(segmentation, whole(images), bundle)
    timings = timings | {"finish_s": perf_counter() - started}
    return _result(volume, segmentation, images, checks, bundle, placement, timings)


def measure(
    scan: Scan,
    *,
    lungs: MaskFile = None,
    lesions: MaskFile = None,
    lobes: MaskFile = None,
    effusion: MaskFile = None,
    seg: MaskFile = None,
    model: str | PathLike[str] | Bundle | None = None,
    series: str | int | None = None,
) -> Result:
    """Make a whole result from a scan and your own masks. The model estimates any that are missing.

    A mask is a NIfTI, NRRD or MetaImage file, a `.seg.nrrd` or a DICOM SEG. One on another grid is
    resampled. Given masks are not cleaned up.

    Args:
        scan: a path that `read_scan` takes, or a `Volume`.
        lungs: 1 for the right lung and 2 for the left, or 1 for both.
        lesions: 1 for ground glass, 2 for consolidation and 3 for a lesion of unstated kind.
        lobes: 1 to 3 for the right upper, middle and lower lobe, and 4 and 5 for the left upper
            and lower. Without `lungs`, they are the lungs too.
        effusion: 1 on the right and 2 on the left, or 1 for both.
        seg: a DICOM SEG or a `.seg.nrrd`, whose segments are known by their names. The masks
            above take the place of its own.
        model: a bundle or its path. The default is the shipped model.
        series: the number or UID of the DICOM series to use. The default is the best suited.

    Returns:
        The masks and the report, which says which were given.

    Raises:
        ScanError: if the scan or a mask can't be used, or a mask is not this scan's.
        UnreadableError: if the system keeps a file from being read.
        BundleError: if the model can't be loaded, or gets its known answer wrong.
    """
    from pandfog.scans.masks import Masks, read_mask, read_segments

    bundle = model if isinstance(model, Bundle) else load_bundle(model)
    volume = scan if isinstance(scan, Volume) else read_scan(scan, series=series)
    named = Masks({}, []) if seg is None else read_segments(require_exists(seg), volume)
    files = {LUNGS: lungs, LESIONS: lesions, LOBES: lobes, EFFUSION: effusion}
    given = named.by_name | {
        name: read_mask(require_exists(path), volume, name, GIVEN_VALUES[name])
        for name, path in files.items()
        if path is not None
    }
    if not given:
        return segment(volume, model=bundle)
    if LOBES in given:
        require_usual_numbering(given[LOBES])
    prepared, settings = prepare(volume, bundle), bundle.manifest.preprocessing
    anatomy, grid = prepared.anatomy, prepared.grid
    estimate = prepared.outline()
    joined = join(given, estimate.segmentation, volume, anatomy)
    segmentation, notes = joined.segmentation, [given_masks(given), *joined.notes]
    if named.left_out:
        # Their names are free text, which could name the patient.
        notes.append(f"Segments that were not recognised, and left out: {len(named.left_out)}.")
    images = GriddedScan(volume, segmentation.grid, settings).images
    require_chest(segmentation, images, settings, volume.source.choice)
    pose = anatomy.pose if anatomy else None
    header, in_view = check_header(pose, volume), pose.in_view if pose else None
    has_lungs = segmentation.origins[LUNGS] == "given"
    overruled = header.reason if has_lungs else None
    if has_lungs:  # The user vouches for the lungs, so the anatomy only warns.
        notes += [overruled] if overruled else []
        header, in_view = HeaderCheck(), None
    checks = Checks(
        exposed_share_of(segmentation, images, settings),
        in_view,
        header,
        doubts=[] if LESIONS in given else estimate.doubts,
        notes=notes,
        reasons=joined.reasons,
        overruled=bool(overruled),
    )
    if has_lungs or checks.show_lobes:
        segmentation, more = with_given_lobes(
            segmentation, given.get(LOBES), grid, prepared.images, bundle
        )
        checks = replace(checks, notes=[*notes, *more])
    placement = Placement(edge=volume.geometry.axial_shape[0], cloud=0)
    return _result(volume, segmentation, images, checks, bundle, placement, {})


def measure_again(
    volume: Volume,
    corrected: Segmentation,
    grid: Grid,
    images: Slices,
    *,
    anatomy: Anatomy | None,
    bundle: Bundle,
    earlier: Report,
) -> Result:
    """Measure and grade a result whose masks a reader has corrected.

    The model's doubts are dropped once its lungs or lesions are edited. The header check stays.

    Args:
        volume: the scan.
        corrected: the masks, on the scan's voxels within the grid's box.
        grid: the grid that `prepare` laid on the scan.
        images: the scan on that grid.
        anatomy: what `prepare` found.
        bundle: the model that made the first result.
        earlier: the report before the correction.

    Raises:
        UnsuitableScanError: if the masks hold no lung.
    """
    if not corrected.lung_cells.any():
        raise UnsuitableScanError("No lung is left", "Undo that edit, or reject the result.")
    voxels = grid.middle_voxels(volume.geometry)
    cells = [
        own[middle]
        for own, middle in zip(corrected.grid.cells(volume.geometry), voxels, strict=True)
    ]
    on_grid = replace(corrected, labels=corrected.labels[np.ix_(*cells)], grid=grid)
    anatomy = anatomy or find_anatomy(images, grid, bundle)
    pose = anatomy.pose if anatomy else None
    exposed_share = exposed_share_of(on_grid, images, bundle.manifest.preprocessing)
    in_view, header = pose.in_view if pose else None, check_header(pose, volume)
    checks = Checks(exposed_share, in_view, header, earlier.doubts if _by_model(corrected) else ())
    return _result(volume, corrected, images, checks, bundle, earlier.placement, earlier.timings)


def _by_model(segmentation: Segmentation) -> bool:
    """Whether the lungs and the lesions are as the model outlined them."""
    return {segmentation.origins[name] for name in (LUNGS, LESIONS)} == {"model"}


def _result(
    volume: Volume,
    segmentation: Segmentation,
    images: Slices,
    checks: Checks,
    bundle: Bundle,
    placement: Placement,
    timings: dict[str, float],
) -> Result:
    """Measure and grade a segmentation. `images` is the scan on its grid."""
    started = perf_counter()
    lungs, lobes, segments = figures_of(segmentation, volume)
    severity, warnings = assess(lungs, segmentation, checks, volume.source.age_years)
    lungs, segments = checks.header.censored(lungs, segments)
    # The range was calibrated on the model's own outlines of whole, ordinary chests.
    is_ordinary = _by_model(segmentation) and not (severity.withheld or checks.doubts)
    if is_ordinary and (spread := bundle.manifest.spread) is not None:
        lungs = with_ranges(lungs, spread)
    origin, lobes_note = segmentation.origins.get(LOBES), ""
    if origin == "model" and not is_long_enough(segmentation):
        lobes, lobes_note = None, TOO_SHORT
    elif origin and lobes:
        severity, lobes, more = scored(severity, lobes)
        warnings += more
        is_sound = not (severity.withheld or checks.overruled)
        lobes_note = about_lobes(origin, bundle.lobe_dice, is_sound)
    if lungs.total.mean_hu is not None:
        warnings += density_warnings(segmentation, volume)
    timings = timings | {"finish_s": timings.get("finish_s", 0) + perf_counter() - started}
    report = Report(
        not_assessed=NOT_ASSESSED if EFFUSION in segmentation.values else (EFFUSION, *NOT_ASSESSED),
        lungs=lungs,
        lobes=lobes,
        lobes_origin=origin,
        lobes_note=lobes_note,
        segments=segments,
        severity=severity,
        lungs_in_view_percent=None if checks.in_view is None else round(100 * checks.in_view),
        doubts=checks.doubts,
        source=SourceSummary.of(volume, images),
        warnings=[*volume.source.warnings, *checks.notes, *warnings, *map(str, checks.doubts)],
        model=Model(name=bundle.manifest.name, sha256=bundle.sha256, licence=bundle.licence),
        release=release(),
        slices_per_outline=segmentation.grid.group,
        placement=placement,
        timings={name: round(seconds, 3) for name, seconds in timings.items()},
    )
    return Result(report, segmentation, volume, images, bundle.manifest.preprocessing)


def segment(
    scan: Scan,
    *,
    model: str | PathLike[str] | Bundle | None = None,
    series: str | int | None = None,
    every_slice: bool = False,
) -> Result:
    """Segment and measure one scan in this process, on every core.

    Args:
        scan: a path that `read_scan` takes, or a `Volume`.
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
    with thread_pool(1) as background, ExitStack() as stack:
        checked = background.submit(check_known_answer, bundle)
        volume = scan if isinstance(scan, Volume) else read_scan(scan, series=series)
        kept = stack.enter_context(keeping_planes(volume))
        prepared = prepare(kept, bundle, every_slice=every_slice)
        images = prepared.images
        checked.result()
        background.submit(load_writers)
        opened, labels = perf_counter(), prepared.labels()
        result = finish(
            kept,
            prepared.grid,
            images,
            labels,
            anatomy=prepared.anatomy,
            bundle=bundle,
            placement=Placement(edge=volume.geometry.axial_shape[0], cloud=0),
            timings={"open_s": opened - started, "infer_s": perf_counter() - opened},
        )
    return replace(result, _volume=volume)
