"""The public files in ../shared/data."""

import csv

import nibabel as nib
import numpy as np
import pydicom
import pytest

import pandfog
from builders.scans import voxels_of
from pandfog.errors import UnsuitableScanError
from support import canonical, program, run, shared


def in_syntax(ending):
    (path,) = shared("formats/transfer-syntaxes").glob(f"*_1.2.840.10008.1.2{ending}.dcm")
    return path


@pytest.mark.parametrize("ending", ["", ".1.99", ".2", ".5", ".4.57", ".4.70", ".4.80", ".4.90"])
def test_lossless_syntaxes_decode_alike(ending):
    np.testing.assert_array_equal(voxels_of(in_syntax(ending))[0], voxels_of(in_syntax(".1"))[0])


@pytest.mark.parametrize("ending", [".4.50", ".4.51", ".4.81", ".4.91"])
def test_lossy_syntaxes_decode_closely_and_warn(ending):
    assert np.abs(voxels_of(in_syntax(ending))[0] - voxels_of(in_syntax(".1"))[0]).mean() < 20
    assert "loss" in pandfog.read_scan(in_syntax(ending)).source.warnings[0]


@pytest.mark.parametrize("ending", [".4.53", ".4.55"])
def test_retired_syntaxes_are_named(ending):
    with pytest.raises(UnsuitableScanError, match="retired"):
        pandfog.segment(in_syntax(ending))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("pydicom/693_J2KR.dcm", "not look like a chest"),
        ("pydicom/J2K_pixelrep_mismatch.dcm", "not look like a chest"),
        ("pydicom/eCT_Supplemental.dcm", "not in Hounsfield units"),
        ("pydicom/explicit_VR-UN.dcm", "without SliceThickness"),
        ("pydicom/RG3_J2KI.dcm", "modality CR"),
        ("pydicom/liver.dcm", "modality SEG"),
        ("gantry-tilt-uneven", "not look like a chest"),
        ("tilt-without-tag", "not look like a chest"),
        ("abdomen/example_ct_sm.nii.gz", "not look like a chest"),
        ("scout-axial-coronal/1.000000-Scout-01216", "localizer"),
    ],
)
def test_what_is_no_chest_ct_is_refused_for_that(name, reason):
    with pytest.raises(UnsuitableScanError, match=reason):
        pandfog.segment(shared(f"formats/{name}"))


@pytest.mark.parametrize(
    "name",
    [
        "dicom/covid-chest",
        "dicom/covid-slab",
        "formats/scout-axial-coronal/301.000000-CHEST .625 BONE ALGORITH-31104",
        "formats/scout-axial-coronal/601.000000-3X3 CORONAL-24727",
        "formats/pydicom/CT_small.dcm",
        "formats/pydicom/eCT_Supplemental.dcm",
        "formats/pydicom/693_J2KR.dcm",
    ],
)
@pytest.mark.slow
def test_voxels_and_geometry_agree_with_dcm2niix(name, tmp_path):
    (ours, our_affine), (plain, *_) = (
        canonical(*voxels_of(shared(name))),
        dcm2niix(shared(name), tmp_path),
    )
    np.testing.assert_array_equal(ours, plain[0])
    columns = (
        [0, 1, 2, 3] if ours.shape[2] > 1 else [0, 1, 3]
    )  # a lone slice has a thickness, and no step
    np.testing.assert_allclose(our_affine[:, columns], plain[1][:, columns], atol=0.02)


@pytest.mark.parametrize("name", ["formats/gantry-tilt-uneven", "formats/tilt-without-tag"])
def test_a_tilted_stack_agrees_with_dcm2niix_and_with_its_own_positions(name, tmp_path):
    """dcm2niix resamples a tilted stack to new axes, so two axes are checked against the files."""
    (ours, our_affine), (plain, _) = (
        canonical(*voxels_of(shared(name))),
        dcm2niix(shared(name), tmp_path),
    )
    np.testing.assert_array_equal(ours, plain[0])
    np.testing.assert_allclose(our_affine[:, [0, 3]], plain[1][:, [0, 3]], atol=0.02)
    geometry, files = pandfog.read_scan(shared(name)).geometry, sorted(shared(name).glob("*.dcm"))
    for plane in (0, len(files) - 1):
        image = pydicom.dcmread(files[plane])
        last_row = image.ImagePositionPatient + 511 * image.PixelSpacing[0] * np.array(
            image.ImageOrientationPatient[3:]
        )
        np.testing.assert_allclose(
            (np.array(geometry.affine) @ (0, 511, plane, 1))[:3], last_row * (-1, -1, 1), atol=1e-3
        )


def dcm2niix(path, out):
    """The folder's images, with the plain one first."""
    run(
        program("dcm2niix"),
        "-s",
        "y" if path.is_file() else "n",
        "-m",
        "y",
        "-b",
        "n",
        "-f",
        "a",
        "-o",
        out,
        path,
    )
    images = map(nib.load, sorted(out.glob("*.nii"), key=lambda file: len(file.name)))
    return [
        canonical(np.maximum(i.get_fdata(), -1024).reshape((*i.shape, 1)[:3]), i.affine)
        for i in images
    ]


def test_the_axial_series_of_a_study_is_chosen():
    assert (
        pandfog.read_scan(shared("formats/scout-axial-coronal")).source.identity.series_number
        == "301"
    )


@pytest.mark.slow
def test_every_labelled_image_is_accepted_and_every_whole_chest_is_graded():
    with shared("ct/manifest.csv").open() as manifest:
        reports = {
            row["image"]: pandfog.segment(shared(f"ct/{row['image']}")).report
            for row in csv.DictReader(manifest)
        }
    assert len(reports) > 100
    assert {
        name: r.severity.withheld
        for name, r in reports.items()
        if r.severity.withheld and "sirm" not in name
    } == {}
    assert all(r.severity.withheld for name, r in reports.items() if "sirm" in name)


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("covid-slab", 20, 80), ("clear-slab-1", 0, 1), ("clear-slab-2", 0, 1)],
)
def test_slabs_are_measured_and_not_graded(name, low, high):
    report = pandfog.segment(shared(f"dicom/{name}")).report
    assert low <= report.lungs.total.involved_percent <= high
    assert "partly in view" in report.severity.withheld
