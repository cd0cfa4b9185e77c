"""Whether a file is an unchanged part of a result, judged by its content.

This is for results with no record of hashes: those of release 0.1.0, and those copied without their hidden files.
"""

import json
from contextlib import suppress
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
from numpy.typing import NDArray

from pandfog.results import folder as files
from pandfog.results.key_slices import is_key_slices
from pandfog.results.report import Report, read_report
from pandfog.scans.dicom import is_our_own
from pandfog.scans.nifti import affine_mm

ROUNDING_ML = 0.006


def is_result_file(path: Path) -> bool:
    with suppress(
        Exception
    ):  # nibabel and pydicom raise many kinds of error on a file that is not theirs
        if path.name == files.ERROR:
            return list(json.loads(path.read_bytes())) == ["schema_version", "error"]
        if path.name == files.KEY_SLICES:
            return is_key_slices(path)
        if path.name in files.DICOM_FILES:
            return is_our_own(pydicom.dcmread(path, stop_before_pixels=True))
        report = read_report(path.with_name(files.REPORT))
        if path.name == files.REPORT:
            return bool(
                json.loads(path.read_bytes()) == report.model_dump(mode="json", exclude_unset=True)
            )
        if path.name == files.PAGE:
            page = path.read_text(encoding="utf-8")
            return report.model.sha256[:12] in page and report.severity.headline in page
        return path.name in (files.LUNGS, files.LESIONS) and _is_mask_of(report, path)
    return False


def _is_mask_of(report: Report, path: Path) -> bool:
    """An edit changes how many voxels have each value, and the rest of the result says how many had."""
    image = nib.load(path)
    assert isinstance(image, nib.Nifti1Image)
    if image.header.get_intent()[0] != "label":
        return False
    mask = np.asarray(image.dataobj)
    counts = np.array([np.count_nonzero(mask == value) for value in (1, 2)])
    if counts.sum() != np.count_nonzero(mask):
        return False
    is_lungs = path.name == files.LUNGS
    if (
        report.source.format == "dicom"
    ):  # whose slices may lie unevenly, so that millilitres would not tell
        expected = _voxels_by_segment(path.with_name(files.SEGMENTATION))
        return np.array_equal(counts, expected[:2] if is_lungs else expected[2:])
    right, left, total = report.lungs.right, report.lungs.left, report.lungs.total
    expected_ml = (
        (right.volume_ml, left.volume_ml)
        if is_lungs
        else (total.ground_glass_ml, total.consolidation_ml)
    )
    voxel_ml = abs(np.linalg.det(affine_mm(image)[:3, :3])) / 1000
    return np.allclose(counts * voxel_ml, expected_ml, rtol=1e-6, atol=ROUNDING_ML)


def _voxels_by_segment(path: Path) -> NDArray[np.float64]:
    segmentation = pydicom.dcmread(path)
    size, counts = segmentation.Rows * segmentation.Columns, np.zeros(4)
    packed = np.frombuffer(segmentation.PixelData, np.uint8)
    for frame, group in enumerate(segmentation.PerFrameFunctionalGroupsSequence):
        start, skipped = divmod(frame * size, 8)
        bits = np.unpackbits(packed[start:], count=skipped + size, bitorder="little")[skipped:]
        counts[group.SegmentIdentificationSequence[0].ReferencedSegmentNumber - 1] += (
            np.count_nonzero(bits)
        )
    return counts
