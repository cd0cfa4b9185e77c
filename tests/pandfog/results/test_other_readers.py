"""Our masks and DICOM objects, as dcmqi, highdicom, cornerstone and ITK read them."""

import json
import shutil
from pathlib import Path

import highdicom as hd
import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK
from hypothesis import given
from hypothesis import strategies as st

import pandfog
from builders.scans import GUIDED_MODEL, write_series
from pandfog.image.untilted import Untilted
from pandfog.image.volume import Geometry
from pandfog.scans.masks.label_maps import on_scan
from support import beside_python, dicom_errors, four_masks, npm_install, program, run

CORNERSTONE = [f"@cornerstonejs/{name}@5.14.0" for name in ("adapters", "core", "tools")]


def tilted(affine, degrees, axis=1):
    """The planes lean about one of their own axes, while the table still moves along z."""
    angle, leaning = np.radians(degrees), affine.copy()
    leaning[[axis, 2], axis] = affine[axis, axis] * np.array([np.cos(angle), np.sin(angle)])
    return leaning


@pytest.fixture(scope="module", params=[0, 15, -15])
def measured(request, phantom, tmp_path_factory):
    """A series, its result, the result's folder, and the SEG for readers that can't shear."""
    folder = tmp_path_factory.mktemp("readers")
    scan = write_series(folder / "scan", phantom[0], tilted(phantom[1], request.param))
    (result := pandfog.segment(scan)).save(folder / "result")
    assert (folder / "result/seg_untilted.dcm").exists() == bool(request.param)
    name = "seg_untilted.dcm" if request.param else "seg.dcm"
    return scan, result, folder / "result", folder / "result" / name


def assert_same_places(image, mask, affine):
    """Every voxel of `mask` is in the ITK image where the scan has it, and no other is."""
    lps = nib.affines.apply_affine(affine, np.argwhere(mask)) * (-1, -1, 1)
    axes = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    index = np.linalg.solve(axes, (lps - image.GetOrigin()).T)
    voxels = SimpleITK.GetArrayFromImage(image).T > 0
    assert voxels[tuple(np.rint(index).astype(int))].all()
    assert voxels.sum() == mask.sum() > 0


def test_itk_places_the_nifti_masks_and_they_read_back_unchanged(measured):
    scan, result, folder, _ = measured
    for name in ("lungs", "lesions"):
        image = SimpleITK.ReadImage(folder / f"{name}.nii.gz")
        assert_same_places(image, getattr(result, name) > 0, result.affine)
    masks = {name: folder / f"{name}.nii.gz" for name in ("lungs", "lesions", "lobes")}
    ranges = {side: {"involved_range_percent"} for side, _ in result.report.lungs}
    again = pandfog.measure(scan, **masks).report.lungs
    assert again.model_dump(exclude=ranges) == result.report.lungs.model_dump(exclude=ranges)


def test_dcmqi_reads_the_same_voxels_in_the_same_places(measured, tmp_path):
    _, result, _, segmentation = measured
    options = "--inputDICOM", segmentation, "--outputDirectory", tmp_path
    run(beside_python("segimage2itkimage"), *options)
    for number, mask in enumerate(four_masks(result), 1):
        assert_same_places(SimpleITK.ReadImage(tmp_path / f"{number}.nrrd"), mask, result.affine)
    assert dicom_errors(segmentation) == []


def test_highdicom_finds_a_frame_for_each_image_and_segment(measured):
    scan, result, folder, _ = measured
    images = [pydicom.dcmread(path).SOPInstanceUID for path in sorted(scan.iterdir())]
    read = hd.seg.segread(folder / "seg.dcm")
    np.testing.assert_array_equal(read.get_pixels_by_source_instance(images).T, four_masks(result))
    assert (read.NumberOfFrames, read.SeriesDate) == (4 * len(images), read.ContentDate)
    assert [dicom_errors(folder / name) for name in ("seg.dcm", "sr.dcm")] == [[], []]


@pytest.fixture(scope="module")
def cornerstone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cornerstone")
    npm_install(folder, *CORNERSTONE, "@babel/runtime@7", "esbuild@0.28.2")
    script = shutil.copy(Path(__file__).with_name("read_with_cornerstone.js"), folder)
    options = "--bundle", "--platform=node", f"--outfile={folder}/read.cjs"
    run(folder / "node_modules/.bin/esbuild", script, *options)
    return folder / "read.cjs"


@pytest.mark.slow
@pytest.mark.xdist_group("cornerstone")
@pytest.mark.parametrize("deflated", [False, True])
def test_cornerstone_lays_the_same_voxels_on_the_images(measured, cornerstone, deflated, tmp_path):
    scan, result, folder, _ = measured
    sent = pydicom.dcmread(folder / "seg.dcm")
    if deflated:
        sent.file_meta.TransferSyntaxUID = pydicom.uid.DeflatedExplicitVRLittleEndian
    sent.save_as(tmp_path / "seg.dcm")
    run(program("node"), cornerstone, scan, tmp_path / "seg.dcm", tmp_path / "voxels")
    bits = np.fromfile(tmp_path / "voxels", np.uint8).reshape(result.lungs.T.shape).T
    read, masks = np.array([bits >> bit & 1 for bit in range(4)]), np.array(four_masks(result))
    # When it joins two segments in a layer, it may drop the second from slices without the first:
    # https://github.com/cornerstonejs/cornerstone3D/issues/2846
    is_safe = masks[[0, 0, 2, 2]].any(axis=(1, 2), keepdims=True)
    np.testing.assert_array_equal(read * is_safe, masks & is_safe)
    assert (read <= masks).all()


def test_the_groups_that_slicer_reads_pair_with_the_segments_by_order(phantom_series, tmp_path):
    """3D Slicer reads them with this program, and takes its table's columns from the first."""
    (result := pandfog.segment(phantom_series, model=GUIDED_MODEL)).save(tmp_path)
    options = "--inputDICOM", tmp_path / "sr.dcm", "--outputMetadata", tmp_path / "sr.json"
    run(beside_python("tid1500reader"), *options)
    groups = json.loads((tmp_path / "sr.json").read_text())["Measurements"]
    segments = pydicom.dcmread(tmp_path / "seg.dcm").SegmentSequence
    assert [(g["ReferencedSegment"], g["TrackingUniqueIdentifier"]) for g in groups] == [
        (segment.SegmentNumber, segment.TrackingUID) for segment in segments
    ]
    columns = [[item["quantity"] for item in group["measurementItems"]] for group in groups]
    assert all(row == columns[0][: len(row)] for row in columns)
    assert [float(group["measurementItems"][0]["value"]) for group in groups] == [
        segment.volume_ml for segment in result.report.segments
    ]
    content = hd.sr.srread(tmp_path / "sr.dcm").content[0].ContentSequence
    (library,) = (item for item in content if item.name.meaning == "Image Library")
    entries = library.ContentSequence[0].ContentSequence
    assert {e.referenced_sop_instance_uid for e in entries if e.ValueType == "IMAGE"} == {
        pydicom.dcmread(path).SOPInstanceUID for path in phantom_series.iterdir()
    }


@given(st.sampled_from([30, -30]) | st.floats(-35, 35), st.sampled_from([0, 1]), st.integers(1, 3))
def test_a_mask_on_the_untilted_grid_reads_back_voxel_for_voxel(degrees, axis, step_mm):
    """At 30 degrees, shifts of exactly half a pixel occur."""
    scan = Geometry.checked((9, 12, 14), tilted(np.diag([-1.0, -1, step_mm, 1]), degrees, axis))
    mask = np.random.default_rng(0).integers(0, 3, scan.shape, np.uint8)
    if untilted := Untilted.of(scan):
        saved = Geometry.checked(untilted.geometry.shape, np.float32(untilted.geometry.affine))
        read = on_scan(np.stack(list(untilted.placed(mask))), saved, scan, Path("mask"))
        np.testing.assert_array_equal(read, scan.to_axial(mask))
    else:
        assert abs(8 * step_mm * np.sin(np.radians(degrees))) < 0.51
