import highdicom as hd
import nibabel as nib
import nrrd
import numpy as np
import pydicom
import pytest
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

import pandfog
from builders.scans import write_nifti, write_series
from pandfog.errors import UnsuitableScanError
from pandfog.image.segment_names import meaning_of
from pandfog.image.segments import SIDES
from pandfog.results.report import read_report
from support import cli, contents, dicom_errors, has_masks_of


@pytest.fixture(scope="module")
def saved(phantom_series, tmp_path_factory):
    pandfog.segment(phantom_series).save(folder := tmp_path_factory.mktemp("result"))
    return folder


@pytest.fixture
def mask(tmp_path, phantom):
    def write(voxels, affine=phantom[1]):
        return write_nifti(tmp_path / f"{len(list(tmp_path.iterdir()))}.nii", voxels, affine)

    return write


def figures(report):
    parts = *report.lungs, *report.lobes
    return [part.model_dump(exclude={"involved_range_percent"}) for _, part in parts]


@pytest.mark.parametrize(
    "options",
    [
        {"lungs": "lungs.nii.gz", "lesions": "lesions.nii.gz"},
        {"lobes": "lobes.nii.gz", "lesions": "lesions.nii.gz"},
        {"lungs": "lungs.nii.gz"},
        {"lesions": "seg.dcm"},
        {"seg": "seg.dcm"},
    ],
)
def test_a_results_own_masks_give_its_figures(phantom_series, saved, options):
    result = pandfog.measure(phantom_series, **{k: saved / name for k, name in options.items()})
    assert figures(result.report) == figures(read_report(saved))
    assert result.report.severity == read_report(saved).severity
    assert result.report.lungs.total.involved_range_percent is None
    assert has_masks_of(saved, result)


def test_an_edit_gives_plain_arithmetic_and_the_files_say_what_was_given(
    phantom_series, phantom_result, mask, tmp_path
):
    lungs, lesions = phantom_result.lungs, phantom_result.lesions.copy()
    lesions[lungs == 2] = 2
    cli("measure", phantom_series, "--lesions", mask(lesions), "-o", out := tmp_path / "out")
    report = read_report(out)
    assert (report.lungs.left.involved_percent, report.severity.ct_grade) == (100, 4)
    voxel_ml = abs(np.linalg.det(phantom_result.affine)) / 1000
    assert report.lungs.total.consolidation_ml == pytest.approx(
        (lesions == 2).sum() * voxel_ml, abs=0.01
    )
    described = pydicom.dcmread(out / "seg.dcm").SegmentSequence
    assert [s.SegmentAlgorithmType for s in described[1:4]] == ["AUTOMATIC", "MANUAL", "MANUAL"]
    assert "Given masks: lesions." in (out / "report.html").read_text()
    assert dicom_errors(out / "seg.dcm") == []


def test_binary_lungs_get_their_sides_and_unstated_lesions_their_kinds(
    phantom, phantom_nifti, phantom_result, mask
):
    lungs, lesions = phantom_result.lungs, phantom_result.lesions
    result = pandfog.measure(
        phantom_nifti, lungs=mask(lungs.clip(0, 1)), lesions=mask(3 * lesions.clip(0, 1))
    )
    assert np.mean(result.lungs == lungs) > 0.999
    np.testing.assert_array_equal(result.lesions == 2, (lesions > 0) & (phantom[0] > -350))


def test_a_lesion_outside_the_given_lungs_counts_and_an_estimated_one_does_not(
    phantom_nifti, phantom_result, mask
):
    lungs, lesions = phantom_result.lungs, phantom_result.lesions
    without = mask(lungs * (lesions == 0))
    both = pandfog.measure(phantom_nifti, lungs=without, lesions=mask(lesions))
    assert figures(both.report)[2] == figures(phantom_result.report)[2]
    assert "outside the given lungs" in " ".join(both.report.warnings)
    assert "misplaced" in both.report.severity.withheld
    assert not pandfog.measure(phantom_nifti, lungs=without).lesions.any()


def test_a_cropped_finer_and_turned_mask_is_resampled(phantom, phantom_nifti, phantom_result, mask):
    finer = np.diag([0.5, 1, 1, 1])
    finer[0, 3] = -0.25
    image = nib.Nifti1Image(phantom_result.lungs.repeat(2, axis=0), phantom[1] @ finer)
    image = image.slicer[20:-20, 10:-10].as_reoriented([[1, -1], [2, 1], [0, -1]])
    result = pandfog.measure(phantom_nifti, lungs=mask(np.asarray(image.dataobj), image.affine))
    np.testing.assert_array_equal(result.lungs, phantom_result.lungs)


def test_slicers_layers_are_read_by_their_names(phantom, phantom_nifti, phantom_result, tmp_path):
    header = {
        "space": "right-anterior-superior",
        "space directions": [[np.nan] * 3, *phantom[1][:3, :3].T],
        "space origin": phantom[1][:3, 3],
    }
    segments = ("Lung_L", 0, 7), ("right lung", 0, 4), ("GGO", 1, 2), ("Consolidation", 1, 1)
    for number, (name, layer, value) in enumerate([*segments, ("Trachea", 0, 9)]):
        fields = {"Name": name, "Layer": str(layer), "LabelValue": str(value)}
        header |= {f"Segment{number}_{key}": text for key, text in fields.items()}
    layers = [np.take([0, 4, 7], phantom_result.lungs), np.take([0, 2, 1], phantom_result.lesions)]
    nrrd.write(str(path := tmp_path / "a.seg.nrrd"), np.array(layers, "u1"), header)
    result = pandfog.measure(phantom_nifti, seg=path)
    assert figures(result.report) == figures(phantom_result.report)
    assert "left out: 1." in " ".join(result.report.warnings)
    assert "Trachea" not in result.report.model_dump_json()
    with pytest.raises(UnsuitableScanError, match="whether Trachea"):
        pandfog.measure(phantom_nifti, lesions=path)


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_another_programs_seg_is_read_by_its_codes(phantom_series, phantom_result, tmp_path, kind):
    images = [pydicom.dcmread(path) for path in sorted(phantom_series.iterdir())]
    for image in images:
        for keyword in ("AccessionNumber", "StudyID", "StudyDate", "StudyTime", "PatientBirthDate"):
            image.setdefault(keyword, "")
    described = [
        hd.seg.SegmentDescription(n, f"Segment {n}", codes.SCT.Organ, code, "MANUAL")
        for n, code in enumerate((Code(*side.type) for side in SIDES), 1)
    ]
    seg = hd.seg.Segmentation(
        images, phantom_result.lungs.T, kind, described, hd.UID(), 1, hd.UID(), 1, *"abcd"
    )
    seg.save_as(tmp_path / "seg.dcm")
    result = pandfog.measure(phantom_series, seg=tmp_path / "seg.dcm")
    np.testing.assert_array_equal(result.lungs, phantom_result.lungs)


def test_masks_that_do_not_fit_are_refused_with_the_cause(
    phantom, phantom_nifti, phantom_result, saved, mask, tmp_path
):
    lungs, shifted = phantom_result.lungs, phantom[1] + np.eye(4, k=3) * 200
    other_series = write_series(tmp_path / "other", *phantom)
    for scan, path, cause in (
        (phantom_nifti, mask(100 * (lungs == 1).view("u1")), "label 100"),
        (phantom_nifti, mask(np.take([0, 2, 1], lungs).astype("u1")), "wrong way round"),
        (phantom_nifti, mask(lungs, shifted), "does not put it in"),
        (phantom_nifti, mask(lungs, np.eye(4)), "does not put it in"),
        (phantom_nifti, saved / "seg.dcm", "only a DICOM scan"),
        (other_series, saved / "seg.dcm", "another series"),
    ):
        with pytest.raises(UnsuitableScanError, match=cause):
            pandfog.measure(scan, lungs=path)


def test_given_lungs_that_the_scan_cuts_at_the_side_get_no_grade(phantom, phantom_result, mask):
    inside = slice(np.flatnonzero(phantom_result.lungs.any(axis=(1, 2)))[15], None)
    result = pandfog.measure(mask(phantom[0][inside]), lungs=mask(phantom_result.lungs[inside]))
    assert "at the sides" in result.report.severity.withheld


def test_dense_given_lung_that_the_model_does_not_see_never_reads_as_clear(
    phantom_nifti, phantom_result, mask
):
    lungs = phantom_result.lungs.copy()
    lungs[40:78, 55:105, :4] = 1
    lungs[45:78, 45:110, 4:10] = 1
    severity = pandfog.measure(phantom_nifti, lungs=mask(lungs)).report.severity
    assert "not counted as opacity" in severity.withheld


def test_likely_slips_are_pointed_out(phantom_nifti, phantom_result, mask, tmp_path):
    lungs = mask(phantom_result.lungs)
    warnings = pandfog.measure(phantom_nifti, lesions=lungs).report.warnings
    assert "as dark as clear lung" in " ".join(warnings)
    twice = "--lesions", lungs, "--lesions", lungs
    assert (
        "more than once"
        in cli("measure", phantom_nifti, *twice, "-o", tmp_path, check=False).stderr
    )


def test_a_given_mask_is_never_overwritten(phantom_series, saved):
    before = contents(saved)
    failed = cli("measure", phantom_series, "--seg", saved / "seg.dcm", "-o", saved, check=False)
    assert "would overwrite" in failed.stderr
    assert contents(saved) == before


@pytest.mark.parametrize(
    ("name", "meaning"),
    [
        ("lung_upper_lobe_left", ("lungs", 2)),
        ("Upper lobe of left lung", ("lungs", 2)),
        ("RUL", ("lungs", 1)),
        ("Pleural effusion, lt", ("effusion", 2)),
        ("Lungs", ("lungs", 3)),
        ("GGO + consolidation", ("lesions", 3)),
        ("Right pleural effusion", ("effusion", 1)),
        ("pericardial effusion", None),
        ("lung vessels", None),
        ("non-infected", None),
        ("liver lesion", None),
    ],
)
def test_a_name_is_understood_or_left_alone(name, meaning):
    assert meaning_of(name) == meaning
