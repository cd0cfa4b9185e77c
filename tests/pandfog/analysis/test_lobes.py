import nibabel as nib
import numpy as np
import pytest

import pandfog
from builders.scans import write_nifti
from pandfog.analysis.fissure_lines import LungImages, moved_to_lines
from pandfog.analysis.severity import score_of
from pandfog.errors import UnsuitableScanError
from pandfog.image.grid import Grid
from pandfog.image.segment_names import meanings_of
from pandfog.image.volume import Geometry
from pandfog.inference.bundle import load_bundle

LUNG_OF = np.array([0, 1, 1, 1, 2, 2])


@pytest.fixture
def measure(tmp_path, phantom, phantom_nifti):
    def with_masks(**masks):
        paths = {
            name: write_nifti(tmp_path / f"{name}.nii", mask.astype("u1"), phantom[1])
            for name, mask in masks.items()
        }
        return pandfog.measure(phantom_nifti, **paths)

    return with_masks


def test_the_lobes_of_a_real_chest_are_exactly_its_lungs_and_lie_in_order(chest_result):
    lobes, report = chest_result.lobes, chest_result.report
    np.testing.assert_array_equal(LUNG_OF[lobes], chest_result.lungs)
    right, front, up = np.transpose(
        [
            nib.affines.apply_affine(chest_result.affine, np.argwhere(lobes == value).mean(0))
            for value in range(1, 6)
        ]
    )
    assert min(right[:3]) > max(right[3:])
    assert up[0] > max(up[1:3])
    assert front[1] > front[0] > front[2]
    assert up[3] > up[4]
    assert front[3] > front[4]
    percents = [100 * np.mean(chest_result.lesions[lobes == value] > 0) for value in range(1, 6)]
    assert [lobe.involved_percent for _, lobe in report.lobes] == pytest.approx(percents, abs=0.01)
    assert report.severity.ct_score == sum(map(score_of, percents))
    assert "estimates overlap the true lobes by 9" in report.lobes_note


def test_the_score_is_cut_where_the_manual_says():
    percents = 0, 0.49, 0.5, 4.99, 5, 24.99, 25, 49.99, 50, 74.99, 75, 100
    assert [score_of(percent) for percent in percents] == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5]


def test_a_cut_chest_gets_no_score_and_a_slab_no_lobes(phantom, phantom_result, tmp_path):
    cut = pandfog.segment(pandfog.Volume.from_array(phantom[0][..., :30], phantom[1])).report
    assert "partly in view" in cut.severity.withheld
    assert cut.severity.ct_score is cut.lobes.right_lower.score is None
    slab = pandfog.segment(pandfog.Volume.from_array(phantom[0][..., 18:21], phantom[1]))
    phantom_result.save(tmp_path)
    slab.save(tmp_path)
    assert slab.lobes is slab.report.lobes is None
    assert slab.report.lungs.total.mean_hu < -500
    assert not (tmp_path / "lobes.nii.gz").exists()


def test_one_given_lung_gets_its_lobes_and_no_score(measure, phantom_result):
    result = measure(lungs=phantom_result.lungs == 2)
    assert result.report.lungs.right.involved_percent is None
    assert set(np.unique(result.lobes)) == {0, 4, 5}
    assert result.report.severity.ct_score is None
    assert "right lung" in result.report.severity.withheld


def test_a_few_slices_of_given_lung_get_a_lobe_mask_and_no_figures_from_it(measure, phantom_result):
    result = measure(lungs=phantom_result.lungs * (np.arange(40) % 5 == 0))
    np.testing.assert_array_equal(LUNG_OF[result.lobes], result.lungs)
    assert result.report.lobes is result.report.severity.ct_score is None


def test_lobes_under_a_contradicted_header_claim_no_accuracy(chest, chest_result, tmp_path):
    upside_down = chest_result.affine @ np.diag([1, 1, -1, 1])
    volume = pandfog.read_scan(chest)
    voxels = np.stack([volume.plane(i) for i in range(volume.geometry.shape[0])]).T[::2, ::2]
    upside_down = upside_down @ np.diag([2, 2, 1, 1])
    lungs = write_nifti(tmp_path / "lungs.nii", chest_result.lungs[::2, ::2], upside_down)
    report = pandfog.measure(pandfog.Volume.from_array(voxels, upside_down), lungs=lungs).report
    assert "head and feet" in " ".join(report.warnings)
    assert "far off" in report.lobes_note


@pytest.mark.parametrize("others", [{}, {"lungs": 1}, {"lungs": 2}])
def test_given_lobes_are_kept_and_are_the_lungs_if_none_are_given(measure, phantom_result, others):
    lobes = phantom_result.lobes.copy()
    lobes[..., :22][lobes[..., :22] == 1] = 2
    result = measure(lobes=lobes, **{k: phantom_result.lungs.clip(0, v) for k, v in others.items()})
    np.testing.assert_array_equal(result.lobes, lobes)
    np.testing.assert_array_equal(result.lungs, phantom_result.lungs)
    assert result.report.lobes_note.startswith("The lobes were given")


def test_given_lobes_are_fitted_to_edited_lungs_and_the_report_says_so(measure, phantom_result):
    lungs, lobes = phantom_result.lungs.copy(), phantom_result.lobes.copy()
    lungs[..., 20], lobes[..., 22] = 0, 0
    result = measure(lungs=lungs, lobes=lobes)
    np.testing.assert_array_equal(LUNG_OF[result.lobes], lungs)
    assert "in no given lobe" in (warnings := " ".join(result.report.warnings))
    assert "outside their lung" in warnings


def test_a_removed_lobe_leaves_the_grade_and_no_score(measure, phantom_result):
    report = measure(lobes=np.take([0, 1, 1, 3, 4, 5], phantom_result.lobes)).report
    assert (report.severity.ct_grade, report.severity.ct_score) == (1, None)
    assert "no score without a right middle lobe" in " ".join(report.warnings)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([0, 3, 4, 5, 1, 2], "wrong way round"),  # as lungmask numbers them
        ([0, 1, 2, 3, 5, 4], "wrong way round"),
        ([0, 12, 13, 14, 10, 11], "label 1"),
        ([0, 1, 2, 3, 0, 0], "leave out"),
        ([0, 1, 1, 1, 2, 2], "like a mask of lungs"),
        ([0] * 6, "empty"),
    ],
)
def test_other_numberings_are_refused(measure, phantom_result, values, cause):
    with pytest.raises(UnsuitableScanError, match=cause):
        measure(lungs=phantom_result.lungs, lobes=np.take(values, phantom_result.lobes))


def test_a_lobes_name_gives_its_lung_and_its_lobe():
    assert meanings_of("lung_lower_lobe_left") == [("lungs", 2), ("lobes", 5)]
    assert meanings_of("RML") == [("lungs", 1), ("lobes", 2)]
    assert meanings_of("Middle lobe") == meanings_of("RML")
    assert meanings_of("Lingula") == [("lungs", 2), ("lobes", 4)]
    assert meanings_of("RLL consolidation") == [("lesions", 2)]


@pytest.mark.parametrize("contrast_hu", [0, 50])
def test_a_fissure_moves_to_a_faint_line_and_stays_without_one(contrast_hu):
    geometry = Geometry.checked((50, 120, 80), np.diag([-1.25, -1.25, 2.5, 1]))
    z, y, x = np.indices(geometry.shape) + 0.5
    estimate = (30 + z[:, 0]).astype("f4")
    true = estimate + 5 + 3 * np.sin(x[:, 0] / 20)
    hu = np.random.default_rng(0).normal(-850, 20, z.shape)
    hu += contrast_hu * np.exp(-((y - true[:, None]) ** 2))
    settings = load_bundle().manifest.preprocessing
    images, lungs = settings.to_grey(hu.astype("i2")), np.full(z.shape, 2, np.uint8)
    scan = LungImages(images, lungs, Grid.of_voxels(geometry), settings)
    moved = moved_to_lines([np.zeros((120, 80), "f4"), estimate, estimate], scan)[2]
    assert abs(moved - (true if contrast_hu else estimate)).mean() < 0.7
